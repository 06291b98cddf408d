#include "cc/cpu/vectors/l2/outliers.h"

#include <utility>
#include <vector>

#include "cc/core/outlier.h"
#include "cc/core/rescaled_vector.h"
#include "cc/cpu/base/scalar.h"

namespace normops::cpu {
namespace {

// One vector of the inputs, and RescaledVector's team of one thread. `dy` may be null.
template <class T>
struct Vector {
  int64_t Offset(int64_t channel) const { return start + channel * args.extents.inner; }

  // Calls visit(channel - first, x, dy, scale) for `count` channels.
  template <class Visitor>
  void ForChannels(int64_t first, int64_t count, Visitor visit) const {
    for (int64_t c = first; c < first + count; ++c) {
      const int64_t i = Offset(c);
      visit(c - first, LoadScalar<T>(args.x, i), dy ? LoadScalar<T>(dy, i) : 0,
            args.scale ? LoadScalar<Compute<T>>(args.scale, args.shared_scale ? 0 : c) : 1);
    }
  }

  template <class Visitor>
  void ForEach(Visitor visit) const {
    ForChannels(0, args.extents.axis, [&](int64_t, auto... values) { visit(values...); });
  }
  static double Max(double value) { return value; }
  static double Sum(double value) { return value; }

  const Normalization& args;
  const void* dy;
  int64_t index;
  int64_t start = args.extents.VectorOffset(index);
};

template <class T>
using Outliers = std::vector<std::pair<Vector<T>, RescaledVector>>;

template <class T>
Outliers<T> Measure(const Normalization& args, const void* dy, const void* dnorm, const Tile& tile,
                    void* inverse) {
  using F = Compute<T>;
  Outliers<T> outliers;
  for (int64_t v = 0; v < tile.vectors(); ++v) {
    if (!IsOutlier(LoadScalar<F>(inverse, v))) continue;
    StoreScalar<F>(0, inverse, v);
    const Vector<T> vector{args, dy, tile.first_vector + v};
    outliers.emplace_back(vector,
                          RescaledVector(vector, args.epsilon, OverflowThreshold(args.dtype),
                                         dnorm ? LoadScalar<F>(dnorm, vector.index) : 0));
  }
  return outliers;
}

// Sets each element of `output`, which may be null, to result(rescaled, x, dy, scale).
template <class T, class Result>
OutlierWriter MakeWriter(Outliers<T> outliers, void* output, Result result) {
  return [=, outliers = std::move(outliers)](const Tile& segment, double* dscale) {
    std::vector<T> results(outliers.size() * segment.channels);
    int64_t next = 0;
    for (const auto& outlier : outliers) {
      outlier.first.ForChannels(segment.first_channel, segment.channels,
                                [&](int64_t channel, double x, double dy, double scale) {
                                  if (dscale) dscale[channel] += dy * outlier.second.Unit(x);
                                  StoreScalar<T>(result(outlier.second, x, dy, scale),
                                                 results.data(), next++);
                                });
    }
    return [&outliers, output, segment, results = std::move(results)] {
      for (size_t v = 0; output != nullptr && v < outliers.size(); ++v) {
        for (int64_t c = 0; c < segment.channels; ++c) {
          static_cast<T*>(output)[outliers[v].first.Offset(segment.first_channel + c)] =
              results[v * segment.channels + c];
        }
      }
    };
  };
}

}  // namespace

OutlierWriter MeasureOutliers(const NormalizeArgs& args, const Tile& tile, void* inverse) {
  return VisitType(args.dtype, [&](auto stored) {
    using T = decltype(stored);
    Outliers<T> outliers = Measure<T>(args, nullptr, nullptr, tile, inverse);
    for (const auto& [vector, rescaled] : outliers) {
      if (args.norm) StoreScalar<Compute<T>>(rescaled.norm(), args.norm, vector.index);
    }
    return MakeWriter<T>(std::move(outliers), args.y,
                         [](const RescaledVector& rescaled, double x, double, double scale) {
                           return rescaled.Unit(x) * scale;
                         });
  });
}

OutlierWriter MeasureOutliers(const NormalizeGradArgs& args, const Tile& tile, void* inverse) {
  return VisitType(args.dtype, [&](auto stored) {
    using T = decltype(stored);
    return MakeWriter<T>(Measure<T>(args, args.dy, args.dnorm, tile, inverse), args.dx,
                         [](const RescaledVector& rescaled, auto... values) {
                           return rescaled.Gradient(values...);
                         });
  });
}

}  // namespace normops::cpu
