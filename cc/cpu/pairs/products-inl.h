// The formula whose entries are the inner products with their signs changed, so that less is
// better.
#if defined(NORMOPS_CPU_PAIRS_PRODUCTS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef NORMOPS_CPU_PAIRS_PRODUCTS_INL_H_
#undef NORMOPS_CPU_PAIRS_PRODUCTS_INL_H_
#else
#define NORMOPS_CPU_PAIRS_PRODUCTS_INL_H_
#endif

#include "cc/cpu/pairs/tile_loop-inl.h"

HWY_BEFORE_NAMESPACE();
namespace normops::cpu::HWY_NAMESPACE {
namespace {

template <class Float>
class NegatedProducts {
 public:
  using F = Float;

  NegatedProducts(int64_t queries, int64_t length)
      : length_(length),
        method_(SumsByRows(queries, length) ? SumMethod::kByRows : SumMethod::kProducts) {}

  int64_t length() const { return length_; }
  SumMethod method() const { return method_; }
  PointForm<F> form() const { return {false, method_ == SumMethod::kProducts}; }

  HWY_INLINE F Entry(const F* x, const F* y) const { return -RowSum<Product>(x, y, length_); }

  HWY_INLINE void FromProducts(const TileSums<F>& products, PairTile<F>& tile) const {
    HWY_UNROLL(12)
    for (int i = 0; i < products.kSize; ++i) {
      Store(hn::Neg(products[i]), tile.entries + i * kLanes<F>);
    }
  }

 private:
  const int64_t length_;
  const SumMethod method_;
};

}  // namespace
}  // namespace normops::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // NORMOPS_CPU_PAIRS_PRODUCTS_INL_H_
