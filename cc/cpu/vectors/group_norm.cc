// The formulas are those of layer_norm.cc, with the means taken over a group.
//
// A group is no vector of the driver's, so each chunk takes three steps: one op sums along the
// positions of each channel, a GroupTable turns those sums into factors, and another op writes.
#include <vector>

#include "cc/core/moment_args.h"
#include "cc/cpu/backend.h"
#include "cc/cpu/vectors/group_table.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cc/cpu/vectors/group_norm.cc"
#include "hwy/foreach_target.h"

#include "cc/cpu/vectors/traverse-inl.h"

HWY_BEFORE_NAMESPACE();
namespace normops::cpu::HWY_NAMESPACE {
namespace {

// The inputs of a chunk are x, and for the gradient dy too.
template <class T, bool kGradient>
using Inputs = std::array<const T*, kGradient ? 2 : 1>;

template <class T, bool kGradient>
class SumOp : public OpDefaults<T, 0> {
  using Table = GroupTable<T>;

 public:
  using F = Compute<T>;
  using V = Vec<F>;
  static constexpr int kSums = kGradient ? 4 : 2;
  static constexpr int kFactors = 1;
  static constexpr bool kPivots = true;
  static constexpr bool kOnePass = true;
  static constexpr int64_t kChainLength = 16;

  SumOp(Inputs<T, kGradient> inputs, Table& table)
      : inputs_(inputs),
        pivots_(table.factors()[Table::kPivot]),
        sums_(table.sums()),
        gain_(table.gain()) {}

  Inputs<T, kGradient> inputs() const { return inputs_; }
  std::array<T*, 0> outputs() const { return {}; }
  bool writes() const { return false; }

  void ChoosePivots(const Tile& tile, F* pivots) const {
    std::copy_n(pivots_ + tile.first_vector, tile.vectors(), pivots);
  }

  template <class At>
  HWY_INLINE Vecs<F, kSums> Accumulate(At at, Vecs<F, 0>, V pivot, Vecs<F, kSums> sums) const {
    const V d = hn::Sub(at.Load(inputs_[0]), pivot);
    sums[Table::kSumD] = hn::Add(d, sums[Table::kSumD]);
    sums[Table::kSumDD] = hn::MulAdd(d, d, sums[Table::kSumDD]);
    if constexpr (kGradient) {
      const V dy = at.Load(inputs_[1]);
      sums[Table::kSumDy] = hn::Add(dy, sums[Table::kSumDy]);
      const V gained = hn::Mul(d, hn::Set(Tag<F>(), gain_));
      sums[Table::kSumDyD] = hn::MulAdd(dy, gained, sums[Table::kSumDyD]);
    }
    return sums;
  }

  OutlierWriter Prepare(const Tile& tile, Planes<F> sums, Planes<F>) const {
    for (int k = 0; k < kSums; ++k)
      std::copy_n(sums[k], tile.vectors(), sums_[k] + tile.first_vector);
    return nullptr;
  }

 private:
  Inputs<T, kGradient> inputs_;
  const F* pivots_;
  Planes<F> sums_;
  F gain_;
};

template <class T, bool kGradient>
class WriteOp : public OpDefaults<T, 1> {
  using Table = GroupTable<T>;

 public:
  using F = Compute<T>;
  using V = Vec<F>;
  static constexpr int kSums = 0;
  static constexpr int kFactors = kGradient ? 5 : 3;
  static constexpr bool kOnePass = true;

  WriteOp(Inputs<T, kGradient> inputs, Table& table, T* output)
      : inputs_(inputs), factors_(table.factors()), output_(output) {}

  Inputs<T, kGradient> inputs() const { return inputs_; }
  std::array<T*, 1> outputs() const { return {output_}; }

  OutlierWriter Prepare(const Tile& tile, Planes<F>, Planes<F> factors) const {
    for (int k = 0; k < kFactors; ++k)
      std::copy_n(factors_[k] + tile.first_vector, tile.vectors(), factors[k]);
    return nullptr;
  }

  template <class At>
  HWY_INLINE Vecs<F, 1> Evaluate(At at, Vecs<F, 0>, const Vecs<F, kFactors>& f) const {
    const V d = hn::Sub(at.Load(inputs_[0]), f[Table::kPivot]);
    if constexpr (kGradient) {
      const V direct = hn::MulAdd(at.Load(inputs_[1]), f[Table::kSlope], f[Table::kIntercept]);
      return {hn::NegMulAdd(hn::Mul(d, f[Table::kInverse]), f[Table::kProjection], direct)};
    } else {
      return {hn::MulAdd(d, f[Table::kSlope], f[Table::kIntercept])};
    }
  }

 private:
  Inputs<T, kGradient> inputs_;
  Planes<F> factors_;
  T* output_;
};

// prepare(table, chunk) is the middle step.
template <class T, bool kGradient, class Prepare>
void TraverseGroups(const Standardization& args, const GroupPlan& plan, Inputs<T, kGradient> inputs,
                    void* output, const ThreadPool& pool, Prepare prepare) {
  plan.RunWorkers(pool, [&](TaskQueue& queue, const ThreadPool& inner_pool) HWY_ATTR {
    GroupTable<T> table(args, plan);
    for (; !queue.empty(); queue.pop()) {
      const Chunk chunk = plan.At(queue.front());
      Inputs<T, kGradient> own_inputs = inputs;
      for (const T*& input : own_inputs) input += chunk.offset;
      T* const own_output = static_cast<T*>(output) + chunk.offset;

      table.ChoosePivots(chunk);
      Traverse<T>(SumOp<T, kGradient>(own_inputs, table), chunk.extents, inner_pool);
      prepare(table, chunk);
      Traverse<T>(WriteOp<T, kGradient>(own_inputs, table, own_output), chunk.extents, inner_pool);
    }
  });
}

void GroupNorm(const GroupNormArgs& args, const ThreadPool& pool) {
  VisitType(args.dtype, [&](auto stored) {
    using T = decltype(stored);
    const GroupPlan plan(args.extents, args, sizeof(T));
    const auto prepare = [&](GroupTable<T>& table, const Chunk& chunk) {
      table.PrepareForward(chunk, static_cast<const Compute<T>*>(args.offset));
    };
    TraverseGroups<T, false>(args, plan, {static_cast<const T*>(args.x)}, args.y, pool, prepare);
  });
}

// Adds up rows of `channels` values into `totals`, which may be null.
template <class F>
void AddRows(std::vector<double>& rows, int64_t channels, void* totals) {
  if (totals == nullptr) return;
  for (size_t first = channels; first < rows.size(); first += channels) {
#pragma omp simd
    for (int64_t c = 0; c < channels; ++c) rows[c] += rows[first + c];
  }
  std::copy_n(rows.begin(), channels, static_cast<F*>(totals));
}

void GroupNormGrad(const GroupNormGradArgs& args, const ThreadPool& pool) {
  VisitType(args.dtype, [&](auto stored) {
    using T = decltype(stored);
    const GroupPlan plan(args.extents, args, sizeof(T));
    const T* const x = static_cast<const T*>(args.x);
    const T* const dy = static_cast<const T*>(args.dy);
    // Each batch of samples has a row of its own, so that threads do not change the order of a sum.
    const int64_t channels = args.extents.axis;
    std::vector<double> dscales(plan.batches() * channels), doffsets(dscales.size());
    const auto prepare = [&](GroupTable<T>& table, const Chunk& chunk) {
      const int64_t row = chunk.batch * channels;
      table.PrepareBackward(chunk, dy, &dscales[row], &doffsets[row]);
    };
    TraverseGroups<T, true>(args, plan, {x, dy}, args.dx, pool, prepare);
    AddRows<Compute<T>>(dscales, channels, args.dscale);
    AddRows<Compute<T>>(doffsets, channels, args.doffset);
  });
}

}  // namespace
}  // namespace normops::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace normops::cpu {

HWY_EXPORT(GroupNorm);
template <>
void Run(const GroupNormArgs& args, const ThreadPool& pool) {
  if (args.extents.size() > 0) HWY_DYNAMIC_DISPATCH(GroupNorm)(args, pool);
}

HWY_EXPORT(GroupNormGrad);
template <>
void Run(const GroupNormGradArgs& args, const ThreadPool& pool) {
  if (args.extents.size() > 0) return HWY_DYNAMIC_DISPATCH(GroupNormGrad)(args, pool);
  for (const Fill& fill : IfEmpty(args)) Run(fill);
}

}  // namespace normops::cpu
#endif
