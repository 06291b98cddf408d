// What the forward and the gradient op of normalisation have in common.
#if defined(NORMOPS_CPU_VECTORS_L2_NORMALIZATION_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef NORMOPS_CPU_VECTORS_L2_NORMALIZATION_INL_H_
#undef NORMOPS_CPU_VECTORS_L2_NORMALIZATION_INL_H_
#else
#define NORMOPS_CPU_VECTORS_L2_NORMALIZATION_INL_H_
#endif

#include <algorithm>
#include <vector>

#include "cc/core/normalize_rule.h"
#include "cc/cpu/vectors/driver/traverse-inl.h"
#include "cc/cpu/vectors/l2/outliers.h"

HWY_BEFORE_NAMESPACE();
namespace normops::cpu::HWY_NAMESPACE {
namespace {

template <class T, bool kScaled, bool kHasChannelTerm>
class NormalizationOp : public OpDefaults<T, 1, kScaled, kHasChannelTerm> {
 public:
  using F = Compute<T>;
  using Scale = Vecs<F, kScaled>;

  std::array<const F*, 1> ChannelOperands(const Tile& tile) const {
    return {kScaled && !shared_scale_ ? scale_ + tile.first_channel : scale_};
  }

 protected:
  NormalizationOp(const Normalization& args, const F* scale)
      : rule_(args),
        x_(static_cast<const T*>(args.x)),
        scale_(scale),
        shared_scale_(args.shared_scale) {}

  HWY_INLINE static Vec<F> Scaled(Vec<F> v, Scale scale) {
    return kScaled ? hn::Mul(v, scale[0]) : v;
  }

  NormalizeRule<F> rule_;
  const T* x_;

 private:
  const F* scale_;
  bool shared_scale_;
};

// Runs Op<T, kScaled> on a tensor that is not empty.
template <template <class, bool> class Op, class T, class Args>
void TraverseNormalization(const Args& args, const ThreadPool& pool) {
  using F = Compute<T>;
  const F* scale = static_cast<const F*>(args.scale);
  if (scale == nullptr) return Traverse<T>(Op<T, false>(args, nullptr), args.extents, pool);
  // A shared scale becomes a segment's worth of copies, so that it needs no kernel of its own.
  const std::vector<F> copies(args.shared_scale ? std::min(args.extents.axis, kMaxSegment) : 0,
                              *scale);
  Traverse<T>(Op<T, true>(args, args.shared_scale ? copies.data() : scale), args.extents, pool);
}

}  // namespace
}  // namespace normops::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // NORMOPS_CPU_VECTORS_L2_NORMALIZATION_INL_H_
