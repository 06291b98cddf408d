// The search ops, and the codes that an index makes for them beforehand. NearestNeighbors is the
// plain search, which also has a CUDA kernel. Search and SearchV2 add all that retrieval needs.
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
    if (length > int64_t{1} << 62) {
      return Invalid(kFunction, "keys has shape ", keys.DebugString(), ", but is too wide");
    }
    return MakeShape({keys.dim_size(0), length < 0 ? -1 : CodeBytes(length)});
  }

  // An input that is optional is absent if it is empty.
  static absl::Status CheckOptional(const char* name, const Shape& actual, const Shape& expected) {
    const bool may_be_absent = !actual.IsFullyDefined() || actual.num_elements() == 0;
    return may_be_absent ? absl::OkStatus() : CheckShape(kFunction, name, actual, expected);
  }

  template <class T>
  static const T* Optional(const Shapes& inputs, const Buffers& buffers, int input) {
    return inputs[input].num_elements() > 0 ? static_cast<const T*>(buffers.inputs[input])
                                            : nullptr;
  }

  // The first two inputs are the queries and the keys, and the first two outputs what is found.
  SearchArgs BindPoints(const Shapes& inputs, const Buffers& buffers, int places) const {
    SearchArgs args = settings_;
    args.batch = 1;
    args.x_rows = inputs[0].dim_size(0);
    args.y_rows = inputs[1].dim_size(0);
    args.length = inputs[0].dim_size(1);
    args.x = buffers.inputs[0];
    args.y = buffers.inputs[1];
    args.k = inputs[places].dim_size(0);
    args.distances = buffers.outputs[0];
    args.indices = static_cast<int64_t*>(buffers.outputs[1]);
    return args;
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
    TF_RETURN_IF_ERROR(CheckRows("exclude", inputs[kExcluded], rows));

    TF_ASSIGN_OR_RETURN(const Shape codes, CodesShape(keys));
    TF_RETURN_IF_ERROR(CheckOptional("ids", inputs[kIds], Shape({keys.dim_size(0)})));
    TF_RETURN_IF_ERROR(CheckOptional("codes", inputs[kCodes], codes));
    TF_RETURN_IF_ERROR(CheckOptional("squares", inputs[kSquares], Shape({keys.dim_size(0)})));
    if (inputs[kCodes].num_elements() > 0) {
      TF_RETURN_IF_ERROR(CheckShape(kFunction, "centre", inputs[kCentre], Shape({length})));
    }
    TF_ASSIGN_OR_RETURN(const Shape found, MakeShape({rows, places.dim_size(0)}));
    return Shapes{found, found};
  }

  SearchArgs Bind(const Shapes& inputs, const Buffers& buffers) const {
    SearchArgs args = BindPoints(inputs, buffers, kPlaces);
    args.y_rows = std::clamp<int64_t>(*static_cast<const int64_t*>(buffers.inputs[kKeyCount]), 0,
                                      args.y_rows);
    args.excluded_rows = inputs[kExcluded].dim_size(0);
    args.excluded_per_query = inputs[kExcluded].dim_size(1);
    args.excluded = Optional<int64_t>(inputs, buffers, kExcluded);
    args.ids = Optional<int64_t>(inputs, buffers, kIds);
    args.codes = Optional<uint8_t>(inputs, buffers, kCodes);
    args.centre = Optional<void>(inputs, buffers, kCentre);
    return args;
  }

  int OutputAxis(InputAxis from, int) const {
    if (from.axis != 0) return kNoAxis;
    return from.input == kQueries ? 0 : from.input == kPlaces ? 1 : kNoAxis;
  }

 protected:
  // A matrix with a row for each query, or, if the op allows that, with one for all.
  absl::Status CheckRows(const char* name, const Shape& actual, int64_t queries) const {
    const bool is_shared = shares_rows_ && actual.IsCompatibleWith(Shape({1, -1}));
    return is_shared ? absl::OkStatus() : CheckShape(kFunction, name, actual, Shape({queries, -1}));
  }

  bool shares_rows_ = false;
};

class SearchV2 : public Search {
 public:
  static constexpr char kOp[] = "Normops>SearchV2";
  enum { kRagged = kSquares + 1, kSpans, kValid, kAttributes, kWhere };

  SearchV2() { shares_rows_ = true; }

  static double Padding(int input) { return input == kExcluded || input == kWhere ? -1 : 0; }

  absl::StatusOr<Shapes> OutputShapes(const Shapes& inputs) const {
    TF_ASSIGN_OR_RETURN(const Shapes found, Search::OutputShapes(inputs));
    const int64_t rows = found[0].dim_size(0);
    const int64_t keys = inputs[kKeys].unknown_rank() ? -1 : inputs[kKeys].dim_size(0);
    TF_RETURN_IF_ERROR(CheckShape(kFunction, "ragged_exclude", inputs[kRagged], Shape({-1})));
    TF_RETURN_IF_ERROR(CheckOptional("spans", inputs[kSpans], Shape({rows, 2})));
    TF_RETURN_IF_ERROR(CheckOptional("valid", inputs[kValid], Shape({keys})));
    TF_RETURN_IF_ERROR(CheckRows("where", inputs[kWhere], rows));
    const int64_t columns = inputs[kWhere].unknown_rank() ? -1 : inputs[kWhere].dim_size(1);
    if (columns > 0) {
      TF_RETURN_IF_ERROR(CheckShape(kFunction, "attributes, for this where,", inputs[kAttributes],
                                    Shape({keys, columns})));
    }
    return found;
  }

  SearchArgs Bind(const Shapes& inputs, const Buffers& buffers) const {
    SearchArgs args = Search::Bind(inputs, buffers);
    args.valid = Optional<bool>(inputs, buffers, kValid);
    args.ragged_count = inputs[kRagged].dim_size(0);
    args.ragged = Optional<int64_t>(inputs, buffers, kRagged);
    args.spans = Optional<int64_t>(inputs, buffers, kSpans);
    args.where_rows = inputs[kWhere].dim_size(0);
    args.attribute_count = inputs[kWhere].dim_size(1);
    args.where = Optional<int64_t>(inputs, buffers, kWhere);
    args.attributes = Optional<int64_t>(inputs, buffers, kAttributes);
    return args;
  }
};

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

// As Search, with the filters of SearchArgs in cc/core/search_args.h. `exclude` and `where` may
// have one row for all queries. A `where` without columns is absent, and so are an empty `spans`
// and `valid`.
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
    .Output("distances: Tout")
    .Output("indices: int64")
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
