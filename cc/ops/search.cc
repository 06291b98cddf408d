// The two search ops, and the codes that an index makes for them beforehand. NearestNeighbors is
// the plain search, which also has a CUDA kernel. Search adds all that retrieval needs.
#include <algorithm>

#include "cc/core/search_args.h"
#include "cc/ops/point_sets.h"
#include "cc/ops/register.h"

namespace normops {
namespace {

constexpr char kFunction[] = "nearest_neighbors";
constexpr char kSearchMetric[] = "metric: {'euclidean', 'sqeuclidean', 'cosine', 'dot'}";

class NearestNeighbors : public PointSetsSignature {
 public:
  static constexpr char kOp[] = "Normops>NearestNeighbors";

  NearestNeighbors() : PointSetsSignature(kFunction) {}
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

class SearchSignature : public SignatureDefaults {
 public:
  static constexpr bool kHasGpuKernel = false;

  absl::Status ReadAttrs(const Attrs& attrs) {
    TF_ASSIGN_OR_RETURN(settings_.dtype, ReadDType(attrs, "T"));
    settings_.by_product = attrs["metric"].s() == "dot";
    if (!settings_.by_product) {
      TF_ASSIGN_OR_RETURN(settings_.metric, ReadMetric(kFunction, attrs));
    }
    settings_.exclude_self = attrs["exclude_self"].b();
    return CheckComputeType(kFunction, "Tout", attrs["Tout"].type(), settings_.dtype);
  }

 protected:
  static absl::StatusOr<Shape> CodesShape(const Shape& keys) {
    const int64_t length = keys.dim_size(1);
    if (length > int64_t{1} << 62)
      return Invalid(kFunction, "keys has shape ", keys.DebugString(), ", but is too wide");
    return MakeShape({keys.dim_size(0), length < 0 ? -1 : CodeBytes(length)});
  }

  SearchArgs settings_{};
};

class Search : public SearchSignature {
 public:
  static constexpr char kOp[] = "Normops>Search";
  enum Input { kQueries, kKeys, kKeyCount, kPlaces, kExcluded, kIds, kCodes, kCentre, kSquares };

  static double Padding(int input) { return input == kExcluded ? -1 : 0; }

  absl::StatusOr<Shapes> OutputShapes(const Shapes& inputs) const {
    TF_ASSIGN_OR_RETURN(const Shape queries, WithRank(kFunction, "queries", inputs[kQueries], 2));
    TF_ASSIGN_OR_RETURN(const Shape keys, WithRank(kFunction, "keys", inputs[kKeys], 2));
    TF_ASSIGN_OR_RETURN(const Shape places, WithRank(kFunction, "places", inputs[kPlaces], 2));
    const int64_t rows = queries.dim_size(0), length = queries.dim_size(1);
    TF_RETURN_IF_ERROR(CheckShape(kFunction, "keys", keys, Shape({-1, length})));
    TF_RETURN_IF_ERROR(
        CheckShape(kFunction, "key_count", inputs[kKeyCount], tensorflow::TensorShape()));
    TF_RETURN_IF_ERROR(CheckShape(kFunction, "exclude", inputs[kExcluded], Shape({rows, -1})));

    TF_ASSIGN_OR_RETURN(const Shape codes, CodesShape(keys));
    const auto check_optional = [&](const char* name, Input input, const Shape& expected) {
      const bool may_be_absent =
          !inputs[input].IsFullyDefined() || inputs[input].num_elements() == 0;
      return may_be_absent ? absl::OkStatus()
                           : CheckShape(kFunction, name, inputs[input], expected);
    };
    TF_RETURN_IF_ERROR(check_optional("ids", kIds, Shape({keys.dim_size(0)})));
    TF_RETURN_IF_ERROR(check_optional("codes", kCodes, codes));
    TF_RETURN_IF_ERROR(check_optional("squares", kSquares, Shape({keys.dim_size(0)})));
    if (inputs[kCodes].num_elements() > 0) {
      TF_RETURN_IF_ERROR(CheckShape(kFunction, "centre", inputs[kCentre], Shape({length})));
    }
    TF_ASSIGN_OR_RETURN(const Shape found, MakeShape({rows, places.dim_size(0)}));
    return Shapes{found, found};
  }

  SearchArgs Bind(const Shapes& inputs, const Buffers& buffers) const {
    const auto optional = [&](Input input) {
      return inputs[input].num_elements() > 0 ? buffers.inputs[input] : nullptr;
    };
    SearchArgs args = settings_;
    args.batch = 1;
    args.x_rows = inputs[kQueries].dim_size(0);
    args.y_rows = std::clamp<int64_t>(*static_cast<const int64_t*>(buffers.inputs[kKeyCount]), 0,
                                      inputs[kKeys].dim_size(0));
    args.length = inputs[kQueries].dim_size(1);
    args.x = buffers.inputs[kQueries];
    args.y = buffers.inputs[kKeys];
    args.k = inputs[kPlaces].dim_size(0);
    args.distances = buffers.outputs[0];
    args.indices = static_cast<int64_t*>(buffers.outputs[1]);
    args.excluded_per_query = inputs[kExcluded].dim_size(1);
    args.excluded = static_cast<const int64_t*>(optional(kExcluded));
    args.ids = static_cast<const int64_t*>(optional(kIds));
    args.codes = static_cast<const uint8_t*>(optional(kCodes));
    args.centre = optional(kCentre);
    return args;
  }

  int OutputAxis(InputAxis from, int) const {
    if (from.axis != 0) return kNoAxis;
    return from.input == kQueries ? 0 : from.input == kPlaces ? 1 : kNoAxis;
  }
};

class EncodeKeys : public SearchSignature {
 public:
  static constexpr char kOp[] = "Normops>EncodeKeys";

  absl::StatusOr<Shapes> OutputShapes(const Shapes& inputs) const {
    TF_ASSIGN_OR_RETURN(const Shape keys, WithRank(kFunction, "keys", inputs[0], 2));
    TF_RETURN_IF_ERROR(CheckShape(kFunction, "centre", inputs[1], Shape({keys.dim_size(1)})));
    TF_ASSIGN_OR_RETURN(const Shape codes, CodesShape(keys));
    return Shapes{codes};
  }
  EncodeArgs Bind(const Shapes& inputs, const Buffers& buffers) const {
    return {settings_.dtype,
            settings_.code_form(),
            inputs[0].dim_size(0),
            inputs[0].dim_size(1),
            buffers.inputs[0],
            buffers.inputs[1],
            static_cast<uint8_t*>(buffers.outputs[0])};
  }
  int OutputAxis(InputAxis from, int) const {
    return from.input == 0 && from.axis == 0 ? 0 : kNoAxis;
  }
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
// Row i of `exclude` holds the ids that query i must not get. Places that cannot be filled get
// index -1.
//
// The last four inputs may be empty. Without `ids`, a key's id is its index. `codes` and `centre`
// are those of EncodeKeys, and `squares` is what the stock form would otherwise compute of the
// keys.
NORMOPS_REGISTER_OP(Search)
    .Input("queries: T")
    .Input("keys: T")
    .Input("key_count: int64")
    .Input("places: int32")
    .Input("exclude: int64")
    .Input("ids: int64")
    .Input("codes: uint8")
    .Input("centre: Tout")
    .Input("squares: Tout")
    .Output("distances: Tout")
    .Output("indices: int64")
    .Attr("exclude_self: bool")
    .Attr(kSearchMetric)
    .Attr(kComputeType)
    .Attr(kFloatType);

// A row of bytes for each key, as cc/core/search_args.h describes it.
NORMOPS_REGISTER_OP(EncodeKeys)
    .Input("keys: T")
    .Input("centre: Tout")
    .Output("codes: uint8")
    .Attr(kSearchMetric)
    .Attr(kComputeType)
    .Attr(kFloatType);

}  // namespace
}  // namespace normops
