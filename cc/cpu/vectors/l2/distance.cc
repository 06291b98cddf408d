// out[i] = sum((x[i] - y[i])^2), and its gradient dx = 2 * dout * (x - y) + ddifference = -dy.
#include "cc/core/rescaled_distance.h"
#include "cc/cpu/backend.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cc/cpu/vectors/l2/distance.cc"
#include "hwy/foreach_target.h"

#include "cc/cpu/vectors/driver/traverse-inl.h"

HWY_BEFORE_NAMESPACE();
namespace normops::cpu::HWY_NAMESPACE {
namespace {

// A broadcast row is the channel operand.
template <class T, bool kBroadcast, int kOutputs, bool kHasChannelTerm>
class RowDistanceOp : public OpDefaults<T, kOutputs, kBroadcast, kHasChannelTerm> {
 public:
  using V = Vec<Compute<T>>;
  using Row = Vecs<Compute<T>, kBroadcast>;
  static constexpr bool kStrided = false;

  std::array<const T*, 1> ChannelOperands(const Tile& tile) const {
    return {rows_.other + tile.first_channel};
  }

  auto inputs() const {
    if constexpr (kBroadcast) {
      return std::array{rows_.full};
    } else {
      return std::array{rows_.full, rows_.other};
    }
  }

 protected:
  explicit RowDistanceOp(const RowDistance& args)
      : rows_(args), out_has_compute_type_(args.out_dtype != args.dtype) {}

  // full - other
  template <class At>
  HWY_INLINE V Difference(At at, Row broadcast) const {
    return hn::Sub(at.Load(rows_.full), kBroadcast ? broadcast[0] : at.Load(rows_.other));
  }

  HWY_INLINE V Signed(V v) const {
    return kBroadcast ? hn::Mul(v, hn::Set(Tag<Compute<T>>(), rows_.sign())) : v;
  }

  OrientedRows<T> rows_;
  bool out_has_compute_type_;
};

template <class T, bool kBroadcast>
class DistanceOp : public RowDistanceOp<T, kBroadcast, 1, false> {
 public:
  using F = Compute<T>;
  using V = Vec<F>;
  using Row = Vecs<F, kBroadcast>;
  static constexpr int kSums = 1;
  static constexpr int kFactors = 0;

  explicit DistanceOp(const DistanceArgs& args)
      : DistanceOp::RowDistanceOp(args),
        length_(args.length),
        root_(args.root),
        out_(args.out),
        difference_(static_cast<T*>(args.difference)) {}

  std::array<T*, 1> outputs() const { return {difference_}; }
  bool writes() const { return difference_ != nullptr; }

  template <class At>
  HWY_INLINE Vecs<F, 1> Accumulate(At at, Row broadcast, V, Vecs<F, 1> sums) const {
    const V difference = this->Difference(at, broadcast);
    return {hn::MulAdd(difference, difference, sums[0])};
  }

  OutlierWriter Prepare(const Tile& tile, Planes<F> sums, Planes<F>) const {
    if (root_) TakeRoots(tile, sums[0]);
    if (this->out_has_compute_type_) {
      Convert(sums[0], tile.slabs, static_cast<F*>(out_) + tile.first_vector);
    } else {
      Convert(sums[0], tile.slabs, static_cast<T*>(out_) + tile.first_vector);
    }
    return {};
  }

  template <class At>
  HWY_INLINE Vecs<F, 1> Evaluate(At at, Row broadcast, Vecs<F, 0>) const {
    return {this->Signed(this->Difference(at, broadcast))};
  }

 private:
  HWY_NOINLINE void TakeRoots(const Tile& tile, F* sums) const {
    const F min_square = MinTrustedSquare<F>(length_);
    const int64_t rows = tile.slabs;
#pragma omp simd
    for (int64_t r = 0; r < rows; ++r) sums[r] = RootOrOutlier(sums[r], min_square);
    for (int64_t r = 0; r < rows; ++r) {
      if (IsOutlier(sums[r])) {
        sums[r] = RescaledRowDistance(this->rows_, tile.first_vector + r, length_);
      }
    }
  }

  int64_t length_;
  bool root_;
  void* out_;
  T* difference_;
};

template <class T, bool kBroadcast>
class DistanceGradOp : public RowDistanceOp<T, kBroadcast, 2 - kBroadcast, kBroadcast> {
 public:
  using F = Compute<T>;
  using V = Vec<F>;
  using Row = Vecs<F, kBroadcast>;
  static constexpr int kSums = 0;
  static constexpr int kFactors = 1;
  static constexpr bool kOptionalOutputs = true;

  explicit DistanceGradOp(const DistanceGradArgs& args)
      : DistanceGradOp::RowDistanceOp(args),
        dtype_(args.dtype),
        dout_(args.dout),
        ddifference_(static_cast<const T*>(args.ddifference)),
        dfull_(static_cast<T*>(args.dfull())),
        dother_(static_cast<T*>(args.dother())) {}

  auto outputs() const {
    if constexpr (kBroadcast) {
      return std::array{dfull_};
    } else {
      return std::array{dfull_, dother_};
    }
  }
  ChannelOutput channel_output() const { return {{kBroadcast ? dother_ : nullptr}, dtype_}; }

  OutlierWriter Prepare(const Tile& tile, Planes<F>, Planes<F> factors) const {
    if (this->out_has_compute_type_) {
      Convert(static_cast<const F*>(dout_) + tile.first_vector, tile.slabs, factors[0]);
    } else {
      Convert(static_cast<const T*>(dout_) + tile.first_vector, tile.slabs, factors[0]);
    }
    return {};
  }

  // The gradient of `full`, and that of `other` or a term of it.
  template <class At>
  HWY_INLINE Vecs<F, 2> Evaluate(At at, Row broadcast, Vecs<F, 1> dout) const {
    const V half = hn::Mul(this->Difference(at, broadcast), dout[0]);
    V gradient = hn::Add(half, half);
    if (ddifference_) gradient = hn::Add(gradient, this->Signed(at.Load(ddifference_)));
    return {gradient, hn::Neg(gradient)};
  }

 private:
  DType dtype_;
  const void* dout_;
  const T* ddifference_;
  T* dfull_;
  T* dother_;
};

template <template <class, bool> class Op, class Args>
void TraverseRows(const Args& args, const ThreadPool& pool) {
  VisitType(args.dtype, [&](auto stored) {
    using T = decltype(stored);
    if (args.broadcast == RowDistance::Broadcast::kNeither) {
      Traverse<T>(Op<T, false>(args), args.extents(), pool);
    } else {
      Traverse<T>(Op<T, true>(args), args.extents(), pool);
    }
  });
}

void Distance(const DistanceArgs& args, const ThreadPool& pool) {
  TraverseRows<DistanceOp>(args, pool);
}

void DistanceGrad(const DistanceGradArgs& args, const ThreadPool& pool) {
  TraverseRows<DistanceGradOp>(args, pool);
}

}  // namespace
}  // namespace normops::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace normops::cpu {

HWY_EXPORT(Distance);
template <>
void Run(const DistanceArgs& args, const ThreadPool& pool) {
  if (args.extents().size() == 0) return Run(IfEmpty(args));
  HWY_DYNAMIC_DISPATCH(Distance)(args, pool);
}

HWY_EXPORT(DistanceGrad);
template <>
void Run(const DistanceGradArgs& args, const ThreadPool& pool) {
  if (args.extents().size() == 0) return Run(IfEmpty(args));
  HWY_DYNAMIC_DISPATCH(DistanceGrad)(args, pool);
}

}  // namespace normops::cpu
#endif
