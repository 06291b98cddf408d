#include "cc/cpu/outliers.h"

#include <utility>
#include <vector>

#include "cc/core/rescaled_vector.h"
#include "cc/cpu/scalar.h"

namespace normops::cpu {
namespace {

// One vector of the inputs, and RescaledVector's team of one thread. `dy` may be null.
template <class T>
struct Vector {
  // Calls visit(element, channel - first, x, dy, scale) for `count` channels.
  template <class Visitor>
  void ForChannels(int64_t first, int64_t count, Visitor visit) const {
    const int64_t offset = args.extents.VectorOffset(index);
    for (int64_t c = first; c < first + count; ++c) {
      const int64_t i = offset + c * args.extents.inner;
      visit(i, c - first, LoadScalar<T>(args.x, i), dy ? LoadScalar<T>(dy, i) : 0,
            args.scale ? LoadScalar<Compute<T>>(args.scale, args.shared_scale ? 0 : c) : 1);
    }
  }

  template <class Visitor>
  void ForEach(Visitor visit) const {
    ForChannels(0, args.extents.axis, [&](int64_t, int64_t, auto... values) { visit(values...); });
  }
  static double Max(double value) { return value; }
  static double Sum(double value) { return value; }

  const Normalization& args;
  const void* dy;
  int64_t index;
};

template <class T>
std::vector<std::pair<Vector<T>, RescaledVector>> Measure(const Normalization& args, const void* dy,
                                                          const void* dnorm, const Tile& tile,
                                                          const void* inverse) {
  using F = Compute<T>;
  std::vector<std::pair<Vector<T>, RescaledVector>> outliers;
  for (int64_t v = 0; v < tile.vectors(); ++v) {
    if (LoadScalar<F>(inverse, v) >= 0) continue;
    const Vector<T> vector{args, dy, tile.first_vector + v};
    outliers.emplace_back(vector,
                          RescaledVector(vector, args.epsilon, OverflowThreshold(args.dtype),
                                         dnorm ? LoadScalar<F>(dnorm, vector.index) : 0));
  }
  return outliers;
}

}  // namespace

OutlierWriter MeasureOutliers(const NormalizeArgs& args, const Tile& tile, const void* inverse) {
  return VisitType(args.dtype, [&](auto stored) -> OutlierWriter {
    using T = decltype(stored);
    auto outliers = Measure<T>(args, nullptr, nullptr, tile, inverse);
    for (const auto& [vector, rescaled] : outliers) {
      if (args.norm) StoreScalar<Compute<T>>(rescaled.norm(), args.norm, vector.index);
    }
    return [&args, outliers = std::move(outliers)](const Tile& segment, double*) {
      for (const auto& outlier : outliers) {
        outlier.first.ForChannels(segment.first_channel, segment.channels,
                                  [&](int64_t i, int64_t, double x, double, double scale) {
                                    StoreScalar<T>(outlier.second.Unit(x) * scale, args.y, i);
                                  });
      }
    };
  });
}

OutlierWriter MeasureOutliers(const NormalizeGradArgs& args, const Tile& tile,
                              const void* inverse) {
  return VisitType(args.dtype, [&](auto stored) -> OutlierWriter {
    using T = decltype(stored);
    return [&args, outliers = Measure<T>(args, args.dy, args.dnorm, tile, inverse)](
               const Tile& segment, double* dscale) {
      for (const auto& outlier : outliers) {
        const RescaledVector& rescaled = outlier.second;
        const auto write = [&](int64_t i, int64_t channel, double x, double dy, double scale) {
          if (dscale) dscale[channel] += dy * rescaled.Unit(x);
          if (args.dx) StoreScalar<T>(rescaled.Gradient(x, dy, scale), args.dx, i);
        };
        outlier.first.ForChannels(segment.first_channel, segment.channels, write);
      }
    };
  });
}

}  // namespace normops::cpu
