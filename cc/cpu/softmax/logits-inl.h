// What the two passes of pairwise_logsumexp share.
//
// Each has sums along the rows and along the columns, and none may depend on the threads. So both
// take the rows of x a block at a time, and deal fixed *groups* of the keys to the threads. A sum
// for a key is then one thread's alone. A sum for a query has a part from each group, and these are
// added in order when the block is done.
#if defined(NORMOPS_CPU_SOFTMAX_LOGITS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef NORMOPS_CPU_SOFTMAX_LOGITS_INL_H_
#undef NORMOPS_CPU_SOFTMAX_LOGITS_INL_H_
#else
#define NORMOPS_CPU_SOFTMAX_LOGITS_INL_H_
#endif

#include <algorithm>
#include <limits>
#include <vector>

#include "cc/core/logsumexp_args.h"
#include "cc/cpu/base/exp-inl.h"
#include "cc/cpu/pairs/blocks-inl.h"
#include "cc/cpu/pairs/products-inl.h"

HWY_BEFORE_NAMESPACE();
namespace normops::cpu::HWY_NAMESPACE {
namespace {

class KeyGroups {
 public:
  // A group's part of a sum costs as much as some 16 keys, so more groups must also be larger.
  explicit KeyGroups(int64_t keys) : keys_(keys) {
    while (count_ < 64 && keys / (2 * count_) >= (count_ < 8 ? 256 : 512)) count_ *= 2;
  }

  int64_t count() const { return count_; }
  Range operator[](int64_t group) const { return {begin(group), begin(group + 1)}; }

 private:
  int64_t begin(int64_t group) const {
    return std::min(CeilDiv(keys_, kStripKeys) * group / count_ * kStripKeys, keys_);
  }

  const int64_t keys_;
  int64_t count_ = 1;
};

template <class F>
class Logits {
  using NarrowId = hwy::MakeSigned<F>;
  static constexpr Tag<F> d{};

 public:
  static constexpr F kNone = -std::numeric_limits<F>::infinity();

  explicit Logits(const LogSumExp& args)
      : x_rows_(args.x_rows),
        x_ids_(args.x_ids, args.x_ids + args.x_rows),
        y_ids_(args.y_ids, args.y_ids + args.y_rows),
        bias_(static_cast<const F*>(args.bias), static_cast<const F*>(args.bias) + args.y_rows) {
    // A narrow id is as wide as a logit, so that a SIMD vector holds equally many.
    if (!std::equal(x_ids_.begin(), x_ids_.end(), args.x_ids) ||
        !std::equal(y_ids_.begin(), y_ids_.end(), args.y_ids)) {
      Renumber(args);
    }
    // Lanes past the last key repeat it, and must be left out whenever it is.
    y_ids_.resize(args.y_rows + kStripKeys, y_ids_.back());
    bias_.resize(args.y_rows + kStripKeys, kNone);
  }

  // Of one query and a SIMD vector of keys, without the bias.
  HWY_INLINE Vec<F> FromProducts(Vec<F> products, int64_t query, int64_t key) const {
    const hn::RebindToSigned<Tag<F>> di;
    const auto same = hn::Eq(hn::Set(di, x_ids_[query]), hn::LoadU(di, &y_ids_[key]));
    return hn::IfThenElse(hn::RebindMask(d, same), hn::Set(d, kNone), products);
  }
  HWY_INLINE Vec<F> Bias(int64_t key) const { return Load(&bias_[key]); }

  // Where a pair is in the saved products.
  HWY_INLINE int64_t SavedAt(int64_t query, int64_t key) const {
    return (key / kStripKeys * x_rows_ + query) * kStripKeys + key % kStripKeys;
  }

 private:
  // Each id becomes its place among the sorted ids of x, or -1.
  void Renumber(const LogSumExp& args) {
    std::vector<int64_t> sorted(args.x_ids, args.x_ids + args.x_rows);
    std::sort(sorted.begin(), sorted.end());
    const auto narrowed = [&](int64_t id) -> NarrowId {
      const auto found = std::lower_bound(sorted.begin(), sorted.end(), id);
      return found != sorted.end() && *found == id ? found - sorted.begin() : -1;
    };
    std::transform(args.x_ids, args.x_ids + args.x_rows, x_ids_.begin(), narrowed);
    std::transform(args.y_ids, args.y_ids + args.y_rows, y_ids_.begin(), narrowed);
  }

  const int64_t x_rows_;
  std::vector<NarrowId> x_ids_, y_ids_;
  std::vector<F> bias_;
};

}  // namespace
}  // namespace normops::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // NORMOPS_CPU_SOFTMAX_LOGITS_INL_H_
