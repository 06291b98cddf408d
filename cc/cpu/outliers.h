// The scalar path of normalisation, for the rare vectors that NormalizeRule calls outliers.
//
// The SIMD loop passes an outlier's input through to the output. So the input is still there for
// the writer afterwards, even when the two share a buffer.
#ifndef NORMOPS_CPU_OUTLIERS_H_
#define NORMOPS_CPU_OUTLIERS_H_

#include "cc/core/args.h"
#include "cc/cpu/driver.h"

namespace normops::cpu {

// Measures each vector of the tile whose `inverse`, an array of the compute type, is negative.
// The first also stores their norms. `args` must outlive the result.
OutlierWriter MeasureOutliers(const NormalizeArgs& args, const Tile& tile, const void* inverse);
OutlierWriter MeasureOutliers(const NormalizeGradArgs& args, const Tile& tile, const void* inverse);

}  // namespace normops::cpu

#endif  // NORMOPS_CPU_OUTLIERS_H_
