// The activations behind a normalisation, as Keras defines them.
#if defined(NORMOPS_CPU_VECTORS_MOMENTS_ACTIVATION_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef NORMOPS_CPU_VECTORS_MOMENTS_ACTIVATION_INL_H_
#undef NORMOPS_CPU_VECTORS_MOMENTS_ACTIVATION_INL_H_
#else
#define NORMOPS_CPU_VECTORS_MOMENTS_ACTIVATION_INL_H_
#endif

#include <type_traits>

#include "cc/core/moment_args.h"
#include "cc/cpu/base/exp-inl.h"
#include "cc/cpu/base/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace normops::cpu::HWY_NAMESPACE {
namespace {

// Each has Value(z), which keeps a NaN, and Gradient(z, dy). They compare and select, because what
// a SIMD maximum does with a NaN depends on the processor.
template <class F>
struct Identity {
  HWY_INLINE static Vec<F> Value(Vec<F> z) { return z; }
  HWY_INLINE static Vec<F> Gradient(Vec<F>, Vec<F> dy) { return dy; }
};

template <class F>
struct Relu {
  HWY_INLINE static Vec<F> Value(Vec<F> z) {
    return hn::IfThenZeroElse(hn::Le(z, hn::Zero(Tag<F>())), z);
  }
  HWY_INLINE static Vec<F> Gradient(Vec<F> z, Vec<F> dy) {
    return hn::IfThenElseZero(hn::Gt(z, hn::Zero(Tag<F>())), dy);
  }
};

template <class F>
struct Relu6 {
  HWY_INLINE static Vec<F> Value(Vec<F> z) {
    const Vec<F> six = hn::Set(Tag<F>(), 6);
    return Relu<F>::Value(hn::IfThenElse(hn::Ge(z, six), six, z));
  }
  HWY_INLINE static Vec<F> Gradient(Vec<F> z, Vec<F> dy) {
    return hn::IfThenElseZero(hn::Lt(z, hn::Set(Tag<F>(), 6)), Relu<F>::Gradient(z, dy));
  }
};

// z * sigmoid(z)
template <class F>
struct Silu {
  HWY_INLINE static Vec<F> Value(Vec<F> z) { return hn::Div(z, InverseSigmoid(z)); }
  HWY_INLINE static Vec<F> Gradient(Vec<F> z, Vec<F> dy) {
    const Vec<F> s = hn::Div(hn::Set(Tag<F>(), 1), InverseSigmoid(z));
    return hn::Mul(dy, hn::MulAdd(z, hn::NegMulAdd(s, s, s), s));
  }

 private:
  // 1 + exp(-z), which may be inf. A NaN need not get through, since z itself is a factor above.
  HWY_INLINE static Vec<F> InverseSigmoid(Vec<F> z) {
    const Tag<F> d;
    if constexpr (std::is_same_v<F, double>) {
      const Vec<F> inverse = hn::Add(hn::Set(d, 1), Exp<F>(hn::Neg(z)));
      const auto overflows = hn::Lt(z, hn::Set(d, -700));
      return hn::IfThenElse(overflows, hn::Inf(d), inverse);
    } else {
      // These loops wait on the chain of steps, and this one is half as long as that of Exp. It
      // loses digits as |z| grows, but the sigmoid is then too near to 0 or 1 to show that.
      const Vec<F> unbounded = hn::Mul(z, hn::Set(d, -1.44269504f));
      const Vec<F> t = hn::Clamp(unbounded, hn::Set(d, -127), hn::Set(d, 128));
      // t = n + r, as in Exp. At those two bounds the bits of 2^n are those of 0 and of inf.
      const Vec<F> rounder = hn::Set(d, 0x1.8p23f + 127);
      const Vec<F> biased = hn::Add(t, rounder);
      const Vec<F> r = hn::Sub(t, hn::Sub(biased, rounder)), square = hn::Mul(r, r);
      const auto power = hn::ShiftLeft<23>(hn::BitCast(hn::RebindToUnsigned<Tag<F>>(), biased));
      // The polynomial of degree 5 that is nearest to 2^r, to 1e-7 of it, by Estrin's scheme.
      const auto line = [&](F constant, F slope) HWY_ATTR {
        return hn::MulAdd(r, hn::Set(d, slope), hn::Set(d, constant));
      };
      const Vec<F> high = hn::MulAdd(line(0.00967151268f, 0.00132647267f), square,
                                     line(0.240222421f, 0.0555073374f));
      const Vec<F> fraction = hn::MulAdd(high, square, line(1, 0.693146978f));
      return hn::MulAdd(fraction, hn::BitCast(d, power), hn::Set(d, 1));
    }
  }
};

// z * relu6(z + 3) / 6
template <class F>
struct HardSilu {
  HWY_INLINE static Vec<F> Value(Vec<F> z) {
    return hn::Mul(z, Sixth(Relu6<F>::Value(Shifted(z))));
  }
  HWY_INLINE static Vec<F> Gradient(Vec<F> z, Vec<F> dy) {
    const Vec<F> shifted = Shifted(z);
    return hn::Mul(dy, Sixth(hn::Add(Relu6<F>::Value(shifted), Relu6<F>::Gradient(shifted, z))));
  }

 private:
  HWY_INLINE static Vec<F> Shifted(Vec<F> z) { return hn::Add(z, hn::Set(Tag<F>(), 3)); }
  HWY_INLINE static Vec<F> Sixth(Vec<F> v) { return hn::Mul(v, hn::Set(Tag<F>(), F{1} / 6)); }
};

// Calls `visit` with a value of the activation's class.
template <class F, class Visitor>
auto VisitActivation(Activation activation, Visitor visit) {
  switch (activation) {
    case Activation::kRelu:
      return visit(Relu<F>{});
    case Activation::kRelu6:
      return visit(Relu6<F>{});
    case Activation::kSilu:
      return visit(Silu<F>{});
    case Activation::kHardSilu:
      return visit(HardSilu<F>{});
    case Activation::kNone:
      break;
  }
  return visit(Identity<F>{});
}

}  // namespace
}  // namespace normops::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // NORMOPS_CPU_VECTORS_MOMENTS_ACTIVATION_INL_H_
