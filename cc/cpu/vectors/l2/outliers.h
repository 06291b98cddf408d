// The scalar path of normalisation, for the rare vectors that NormalizeRule calls outliers.
#ifndef NORMOPS_CPU_VECTORS_L2_OUTLIERS_H_
#define NORMOPS_CPU_VECTORS_L2_OUTLIERS_H_

#include "cc/core/vector_args.h"
#include "cc/cpu/vectors/driver/driver.h"

namespace normops::cpu {

// Measures each vector of the tile whose `inverse`, an array of the compute type, marks an outlier,
// and makes that 0, so that the SIMD loop adds nothing for it to any sum. The first also stores
// their norms. `args` must outlive the result.
OutlierWriter MeasureOutliers(const NormalizeArgs& args, const Tile& tile, void* inverse);
OutlierWriter MeasureOutliers(const NormalizeGradArgs& args, const Tile& tile, void* inverse);

}  // namespace normops::cpu

#endif  // NORMOPS_CPU_VECTORS_L2_OUTLIERS_H_
