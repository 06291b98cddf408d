// The adjacent axes that a normalisation runs over.
#ifndef NORMOPS_OPS_AXIS_RANGE_H_
#define NORMOPS_OPS_AXIS_RANGE_H_

#include <cstdint>
#include <optional>

#include "cc/core/vector_args.h"
#include "cc/ops/signature.h"

namespace normops {

struct AxisRange {
  bool Contains(int axis) const { return begin <= axis && axis < end; }
  Extents ExtentsOf(const Shape& x) const {
    return {Product(x, 0, begin), Product(x, begin, end), Product(x, end, x.dims())};
  }

  int begin, end;
};

// As an op's attributes give them.
struct AdjacentAxes {
  std::optional<AxisRange> In(int rank) const {
    if (first < -rank || first > rank) return std::nullopt;
    const int begin = first < 0 ? first + rank : first;
    if (count > rank - begin) return std::nullopt;
    return AxisRange{begin, count < 0 ? rank : begin + static_cast<int>(count)};
  }

  absl::Status Check(const char* function, const Shape& x) const {
    if (x.unknown_rank() || In(x.dims())) return absl::OkStatus();
    return Invalid(function, "axis is ", first,
                   count > 1 ? absl::StrCat(" with the next ", count - 1) : "",
                   ", but x has shape ", x.DebugString(), ", so an axis must be in [", -x.dims(),
                   ", ", x.dims(), ")");
  }

  int64_t first = 0;  // from the end if negative
  int64_t count = 1;  // or -1 for all that follow
};

}  // namespace normops

#endif  // NORMOPS_OPS_AXIS_RANGE_H_
