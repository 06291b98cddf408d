// The search ops, and the codes that an index makes for them beforehand. NearestNeighbors is the
// plain search, which also has a CUDA kernel. SearchV2 adds all that retrieval needs.
#include "cc/ops/search.h"

#include <algorithm>

#include "cc/ops/point_sets.h"
#include "cc/ops/register.h"

namespace normops {
namespace {

class NearestNeighbors : public PointSetsSignature {
 public:
  static constexpr char kOp[] = "Normops>NearestNeighbors";

  NearestNeighbors() : PointSetsSignature(SearchSignature::kFunction) {}
  absl::Status ReadAttrs(const Attrs& attrs);
  absl::StatusOr<Shapes> OutputShapes(const Shapes& inputs) const;
  NeighborArgs Bind(const Shapes& inputs, const Buffers& buffers) const;
  int OutputAxis(InputAxis from, int) const {
    // Zeros in place of missing keys would be found as neighbours.
    return from.axis == 1 ? kNoAxis : from.input == 0 ? 0 : kMustBeStatic;
  }

 private:
  int64_t k_;
  bool exclude_self_;
};

absl::Status NearestNeighbors::ReadAttrs(const Attrs& attrs) {
  k_ = attrs["k"].i();
  exclude_self_ = attrs["exclude_self"].b();
  if (k_ < 1) return Invalid(function_, "k is ", k_, ", but must be 1 or more");
  return ReadMetricAttrs(attrs);
}

absl::StatusOr<Shapes> NearestNeighbors::OutputShapes(const Shapes& inputs) const {
  TF_ASSIGN_OR_RETURN(const Shape pairs, PairsShape(inputs[0], inputs[1]));
  if (pairs.dims() > 2) {
    return Invalid(function_, "queries has shape ", inputs[0].DebugString(), " and keys has shape ",
                   inputs[1].DebugString(), ", but both must have rank 2");
  }
  const int64_t keys = pairs.unknown_rank() ? -1 : pairs.dim_size(1);
  if (keys >= 0 && k_ > keys - exclude_self_) {
    return Invalid(function_, "k is ", k_, ", but must be at most the number of candidates, ",
                   std::max<int64_t>(keys - exclude_self_, 0));
  }
  TF_ASSIGN_OR_RETURN(const Shape found,
                      MakeShape({pairs.unknown_rank() ? -1 : pairs.dim_size(0), k_}));
  return Shapes{found, found};
}

NeighborArgs NearestNeighbors::Bind(const Shapes& inputs, const Buffers& buffers) const {
  return {BindInputs(inputs, buffers), k_, exclude_self_, buffers.outputs[0],
          static_cast<int64_t*>(buffers.outputs[1])};
}

class NeighborsWithin : public SearchSignature {
 public:
  static constexpr char kOp[] = "Normops>NeighborsWithin";
  enum Input { kQueries, kKeys, kRadius, kMaxPairs, kRoom };

  absl::StatusOr<Shapes> OutputShapes(const Shapes& inputs) const {
    constexpr char kName[] = "neighbors_within";
    const Shape scalar = tensorflow::TensorShape();
    TF_ASSIGN_OR_RETURN(const Shape queries, WithRank(kName, "queries", inputs[kQueries], 2));
    TF_ASSIGN_OR_RETURN(const Shape room, WithRank(kName, "room", inputs[kRoom], 2));
    TF_RETURN_IF_ERROR(CheckShape(kName, "keys", inputs[kKeys], Shape({-1, queries.dim_size(1)})));
    TF_RETURN_IF_ERROR(CheckShape(kName, "radius", inputs[kRadius], scalar));
    TF_RETURN_IF_ERROR(CheckShape(kName, "max_pairs", inputs[kMaxPairs], scalar));
    const Shape found({room.dim_size(0)});
    return Shapes{found, found, Shape({queries.dim_size(0)}), scalar};
  }
  WithinArgs Bind(const Shapes& inputs, const Buffers& buffers) const {
    const auto& [in, out] = buffers;
    return {BindPoints(inputs, buffers, kRoom), in[kRadius],
            std::max<int64_t>(*static_cast<const int64_t*>(in[kMaxPairs]), 0),
            static_cast<int64_t*>(out[2]), static_cast<int64_t*>(out[3])};
  }
  // Padding would be found, and would find keys.
  int OutputAxis(InputAxis, int) const { return kMustBeStatic; }
};

class EncodeKeys : public SearchSignature {
 public:
  static constexpr char kOp[] = "Normops>EncodeKeys";

  absl::Status ReadAttrs(const Attrs& attrs) {
    TF_ASSIGN_OR_RETURN(has_axes_, ReadPresence(kFunction, attrs, "num_axes"));
    return SearchSignature::ReadAttrs(attrs);
  }
  absl::StatusOr<Shapes> OutputShapes(const Shapes& inputs) const {
    TF_ASSIGN_OR_RETURN(const Shape keys, WithRank(kFunction, "keys", inputs[0], 2));
    TF_RETURN_IF_ERROR(CheckShape(kFunction, "centre", inputs[1], Shape({keys.dim_size(1)})));
    int64_t coordinates = keys.dim_size(1);
    if (has_axes_) {
      TF_ASSIGN_OR_RETURN(const Shape axes, AxesShape(inputs[2], keys.dim_size(1)));
      coordinates = axes.dim_size(1);
      const Axes all{nullptr, coordinates, coordinates};
      if (axes.IsFullyDefined() && !all.Fit(axes.dim_size(0))) {
        return Invalid(kFunction, "axes has shape ", axes.DebugString(),
                       ", but must have a positive multiple of 16 columns, and no more than rows");
      }
    }
    TF_ASSIGN_OR_RETURN(const Shape codes, CodesShape(keys.dim_size(0), coordinates));
    return Shapes{codes};
  }
  EncodeArgs Bind(const Shapes& inputs, const Buffers& buffers) const {
    const int64_t width = has_axes_ ? inputs[2].dim_size(1) : 0;
    const auto* const axes = has_axes_ ? static_cast<const float*>(buffers.inputs[2]) : nullptr;
    return {settings_.dtype,
            settings_.code_form(),
            inputs[0].dim_size(0),
            inputs[0].dim_size(1),
            buffers.inputs[0],
            buffers.inputs[1],
            static_cast<uint8_t*>(buffers.outputs[0]),
            {axes, width, width}};
  }
  int OutputAxis(InputAxis from, int) const {
    return from.input == 0 && from.axis == 0 ? 0 : kNoAxis;
  }

 private:
  bool has_axes_;
};

// The k nearest keys of each query: nearest first, NaN last, ties to the lower index. With
// `exclude_self`, key i is no candidate for query i.
NORMOPS_REGISTER_OP(NearestNeighbors)
    .Input("queries: T")
    .Input("keys: T")
    .Output("distances: Tout")
    .Output("indices: int64")
    .Attr("k: int")
    .Attr("exclude_self: bool")
    .Attr(kMetric)
    .Attr(kComputeType)
    .Attr(kFloatType);

// As NearestNeighbors, among the first `key_count` keys, and with the largest products first for
// "dot". k is the number of rows of `places`, so that the results' shape follows from shapes alone.
// Places that cannot be filled get index -1. SearchArgs in cc/core/search_args.h has the filters.
//
// `exclude` and `where` may have one row for all queries, and are absent without columns. The other
// inputs from `ids` on are absent if they are empty. `codes`, `centre` and `sketches` come from
// EncodeKeys, and `squares` is what the stock form would otherwise compute of the keys. The first
// `sketch_width` of the axes are used, and `sketches` may be longer than its panels.
NORMOPS_REGISTER_OP(SearchV2)
    .Input("queries: T")
    .Input("keys: T")
    .Input("key_count: int64")
    .Input("places: int32")
    .Input("exclude: int64")
    .Input("ids: int64")
    .Input("codes: uint8")
    .Input("centre: Tout")
    .Input("squares: Tout")
    .Input("ragged_exclude: int64")
    .Input("spans: int64")
    .Input("valid: bool")
    .Input("attributes: int64")
    .Input("where: int64")
    .Input("axes: num_sketches * float")
    .Input("sketch_width: num_sketches * int64")
    .Input("sketches: num_sketches * uint8")
    .Output("distances: Tout")
    .Output("indices: int64")
    .Attr("num_sketches: int >= 0 = 0")
    .Attr("distinct_ids: bool = false")
    .Attr("exclude_self: bool")
    .Attr(kSearchMetric)
    .Attr(kComputeType)
    .Attr(kFloatType);

// See WithinArgs in cc/core/search_args.h. The first two outputs have a place for each row of
// `room`, of which the first `total` are used.
NORMOPS_REGISTER_OP(NeighborsWithin)
    .Input("queries: T")
    .Input("keys: T")
    .Input("radius: Tout")
    .Input("max_pairs: int64")
    .Input("room: int32")
    .Output("distances: Tout")
    .Output("indices: int64")
    .Output("row_lengths: int64")
    .Output("total: int64")
    .Attr("exclude_self: bool")
    .Attr(kSearchMetric)
    .Attr(kComputeType)
    .Attr(kFloatType);

// A row of bytes for each key, as cc/core/search_args.h describes it: its codes, or with `axes`
// its sketch.
NORMOPS_REGISTER_OP(EncodeKeys)
    .Input("keys: T")
    .Input("centre: Tout")
    .Input("axes: num_axes * float")
    .Output("codes: uint8")
    .Attr("num_axes: int >= 0 = 0")
    .Attr(kSearchMetric)
    .Attr(kComputeType)
    .Attr(kFloatType);

}  // namespace
}  // namespace normops
