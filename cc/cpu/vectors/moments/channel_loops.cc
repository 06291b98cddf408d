#include "cc/cpu/vectors/moments/channel_loops.h"

#include <array>
#include <type_traits>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cc/cpu/vectors/moments/channel_loops.cc"
#include "hwy/foreach_target.h"

#include "cc/cpu/vectors/moments/activation-inl.h"
#include "cc/cpu/vectors/moments/blocks-inl.h"

HWY_BEFORE_NAMESPACE();
namespace normops::cpu::HWY_NAMESPACE {
namespace {

// What all passes share. The inputs are x, and for a gradient dy too.
template <class T, int kInputs>
class Pass : public Outputs<T, 1> {
 public:
  using F = Compute<T>;

  explicit Pass(const LoopOperands<F>& operands)
      : x_(static_cast<const T*>(operands.x)),
        dy_(static_cast<const T*>(operands.dy)),
        output_(static_cast<T*>(operands.output)) {}

  std::array<const T*, kInputs> inputs() const {
    if constexpr (kInputs == 1) {
      return {x_};
    } else {
      return {x_, dy_};
    }
  }
  std::array<T*, 1> outputs() const { return {output_}; }

 protected:
  template <class At>
  HWY_INLINE Vec<F> D(At at, const Factors<F>& f) const {
    return hn::Sub(at.Load(x_), f[kPivot]);
  }
  // Every pass takes z by these very steps, so that all agree on which side of a kink it lies.
  template <class At>
  HWY_INLINE Vec<F> Z(At at, const Factors<F>& f) const {
    return hn::MulAdd(D(at, f), f[kSlope], f[kIntercept]);
  }
  template <class Activate, class At>
  HWY_INLINE Vec<F> G(At at, const Factors<F>& f) const {
    return Activate::Gradient(Z(at, f), at.Load(dy_));
  }

 private:
  const T *x_, *dy_;
  T* output_;
};

template <class T, class F = Compute<T>>
struct SumDeviations : Pass<T, 1> {
  using Pass<T, 1>::Pass;

  template <class At>
  HWY_INLINE TwoSums<F> Accumulate(At at, const Factors<F>& f, TwoSums<F> sums) const {
    const Vec<F> d = this->D(at, f);
    return {hn::Add(d, sums[0]), hn::MulAdd(d, d, sums[1])};
  }
};

template <class T, class Activate, class F = Compute<T>>
struct SumGradients : Pass<T, 2> {
  using Pass<T, 2>::Pass;

  template <class At>
  HWY_INLINE TwoSums<F> Accumulate(At at, const Factors<F>& f, TwoSums<F> sums) const {
    const Vec<F> g = this->template G<Activate>(at, f);
    return {hn::Add(g, sums[0]), hn::MulAdd(g, hn::Mul(this->D(at, f), f[kInverse]), sums[1])};
  }
};

template <class T, class Activate, class F = Compute<T>>
struct WriteY : Pass<T, 1> {
  using Pass<T, 1>::Pass;

  template <class At>
  HWY_INLINE Vecs<F, 1> Evaluate(At at, const Factors<F>& f) const {
    return {Activate::Value(this->Z(at, f))};
  }
};

template <class T, class Activate, class F = Compute<T>>
struct WriteDirectDx : Pass<T, 2> {
  using Pass<T, 2>::Pass;

  template <class At>
  HWY_INLINE Vecs<F, 1> Evaluate(At at, const Factors<F>& f) const {
    return {hn::Mul(this->template G<Activate>(at, f), f[kSlope])};
  }
};

template <class T, class Activate, class F = Compute<T>>
struct WriteDx : Pass<T, 2> {
  using Pass<T, 2>::Pass;

  template <class At>
  HWY_INLINE Vecs<F, 1> Evaluate(At at, const Factors<F>& f) const {
    const Vec<F> direct = hn::MulAdd(this->template G<Activate>(at, f), f[kSlope], f[kDrift]);
    return {hn::NegMulAdd(hn::Mul(this->D(at, f), f[kInverse]), f[kProjection], direct)};
  }
};

// `loops` points to the ChannelLoops of the compute type.
void ChooseLoops(DType dtype, Activation activation, void* loops) {
  VisitType(dtype, [&](auto stored) {
    using T = decltype(stored);
    using F = Compute<T>;
    *static_cast<ChannelLoops<F>*>(loops) = VisitActivation<F>(activation, [](auto activate) {
      using Activate = decltype(activate);
      return ChannelLoops<F>{
          BlockSum<SumDeviations<T>>::Run, BlockSum<SumGradients<T, Activate>>::Run,
          BlockWrite<WriteY<T, Activate>>::Run, BlockWrite<WriteDirectDx<T, Activate>>::Run,
          BlockWrite<WriteDx<T, Activate>>::Run};
    });
  });
}

}  // namespace
}  // namespace normops::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace normops::cpu {

HWY_EXPORT(ChooseLoops);

template <class F>
ChannelLoops<F> ChannelLoops<F>::For(DType dtype, Activation activation) {
  assert(SizeOf(ComputeType(dtype)) == sizeof(F));
  ChannelLoops loops;
  HWY_DYNAMIC_DISPATCH(ChooseLoops)(dtype, activation, &loops);
  return loops;
}

template struct ChannelLoops<float>;
template struct ChannelLoops<double>;

}  // namespace normops::cpu
#endif
