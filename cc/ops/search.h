// The signature of the search, which retired.cc builds on too.
#ifndef NORMOPS_OPS_SEARCH_H_
#define NORMOPS_OPS_SEARCH_H_

#include <algorithm>

#include "cc/core/search_args.h"
#include "cc/ops/point_sets.h"

namespace normops {

inline constexpr char kSearchMetric[] = "metric: {'euclidean', 'sqeuclidean', 'cosine', 'dot'}";

class SearchSignature : public SignatureDefaults {
 public:
  static constexpr bool kHasGpuKernel = false;
  static constexpr char kFunction[] = "nearest_neighbors";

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
  static absl::StatusOr<Shape> CodesShape(int64_t keys, int64_t length) {
    if (length > int64_t{1} << 62) {
      return Invalid(kFunction, "keys has ", length, " columns, but can have 2^62 at most");
    }
    return MakeShape({keys, length < 0 ? -1 : CodeBytes(length)});
  }

  static absl::StatusOr<Shape> AxesShape(const Shape& axes, int64_t length) {
    TF_RETURN_IF_ERROR(CheckShape(kFunction, "axes", axes, Shape({length, -1})));
    return WithRank(kFunction, "axes", axes, 2);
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

class SearchV2 : public SearchSignature {
 public:
  static constexpr char kOp[] = "Normops>SearchV2";
  // The last three come together, or not at all.
  enum Input {
    kQueries,
    kKeys,
    kKeyCount,
    kPlaces,
    kExcluded,
    kIds,
    kCodes,
    kCentre,
    kSquares,
    kRagged,
    kSpans,
    kValid,
    kAttributes,
    kWhere,
    kAxes,
    kSketchWidth,
    kSketches
  };

  static double Padding(int input) { return input == kExcluded || input == kWhere ? -1 : 0; }

  absl::Status ReadAttrs(const Attrs& attrs) {
    TF_ASSIGN_OR_RETURN(has_sketches_, ReadPresence(kFunction, attrs, "num_sketches"));
    settings_.distinct_ids = attrs["distinct_ids"].b();
    return SearchSignature::ReadAttrs(attrs);
  }

  absl::StatusOr<Shapes> OutputShapes(const Shapes& inputs) const {
    TF_ASSIGN_OR_RETURN(const Shape queries, WithRank(kFunction, "queries", inputs[kQueries], 2));
    TF_ASSIGN_OR_RETURN(const Shape keys, WithRank(kFunction, "keys", inputs[kKeys], 2));
    TF_ASSIGN_OR_RETURN(const Shape places, WithRank(kFunction, "places", inputs[kPlaces], 2));
    const int64_t rows = queries.dim_size(0), length = queries.dim_size(1);
    TF_RETURN_IF_ERROR(CheckShape(kFunction, "keys", keys, Shape({-1, length})));
    TF_RETURN_IF_ERROR(
        CheckShape(kFunction, "key_count", inputs[kKeyCount], tensorflow::TensorShape()));
    TF_RETURN_IF_ERROR(CheckFilters(inputs, rows, keys.dim_size(0)));
    TF_RETURN_IF_ERROR(CheckEncodings(inputs, keys, length));
    TF_ASSIGN_OR_RETURN(const Shape found, MakeShape({rows, places.dim_size(0)}));
    return Shapes{found, found};
  }

  SearchArgs Bind(const Shapes& inputs, const Buffers& buffers) const {
    SearchArgs args = BindPoints(inputs, buffers, kPlaces);
    args.y_rows =
        std::clamp<int64_t>(*Optional<int64_t>(inputs, buffers, kKeyCount), 0, args.y_rows);
    args.ids = Optional<int64_t>(inputs, buffers, kIds);
    args.codes = Optional<uint8_t>(inputs, buffers, kCodes);
    args.centre = Optional<void>(inputs, buffers, kCentre);
    if (has_sketches_ && args.codes) BindSketches(inputs, buffers, args);

    args.valid = Optional<bool>(inputs, buffers, kValid);
    args.excluded_rows = inputs[kExcluded].dim_size(0);
    args.excluded_per_query = inputs[kExcluded].dim_size(1);
    args.excluded = Optional<int64_t>(inputs, buffers, kExcluded);
    args.ragged_count = inputs[kRagged].dim_size(0);
    args.ragged = Optional<int64_t>(inputs, buffers, kRagged);
    args.spans = Optional<int64_t>(inputs, buffers, kSpans);
    args.where_rows = inputs[kWhere].dim_size(0);
    args.attribute_count = inputs[kWhere].dim_size(1);
    args.where = Optional<int64_t>(inputs, buffers, kWhere);
    args.attributes = Optional<int64_t>(inputs, buffers, kAttributes);
    return args;
  }

  int OutputAxis(InputAxis from, int) const {
    if (from.axis != 0) return kNoAxis;
    return from.input == kQueries ? 0 : from.input == kPlaces ? 1 : kNoAxis;
  }

 private:
  // A matrix with a row for each query, or with one for all.
  static absl::Status CheckRows(const char* name, const Shape& actual, int64_t queries) {
    if (actual.IsCompatibleWith(Shape({1, -1}))) return absl::OkStatus();
    return CheckShape(kFunction, name, actual, Shape({queries, -1}));
  }

  static absl::Status CheckFilters(const Shapes& inputs, int64_t queries, int64_t keys) {
    TF_RETURN_IF_ERROR(CheckRows("exclude", inputs[kExcluded], queries));
    TF_RETURN_IF_ERROR(CheckOptional("ids", inputs[kIds], Shape({keys})));
    TF_RETURN_IF_ERROR(CheckShape(kFunction, "ragged_exclude", inputs[kRagged], Shape({-1})));
    TF_RETURN_IF_ERROR(CheckOptional("spans", inputs[kSpans], Shape({queries, 2})));
    TF_RETURN_IF_ERROR(CheckOptional("valid", inputs[kValid], Shape({keys})));
    TF_RETURN_IF_ERROR(CheckRows("where", inputs[kWhere], queries));
    const int64_t columns = inputs[kWhere].unknown_rank() ? -1 : inputs[kWhere].dim_size(1);
    if (columns <= 0) return absl::OkStatus();
    return CheckShape(kFunction, "attributes, for this where,", inputs[kAttributes],
                      Shape({keys, columns}));
  }

  absl::Status CheckEncodings(const Shapes& inputs, const Shape& keys, int64_t length) const {
    TF_ASSIGN_OR_RETURN(const Shape codes, CodesShape(keys.dim_size(0), keys.dim_size(1)));
    TF_RETURN_IF_ERROR(CheckOptional("codes", inputs[kCodes], codes));
    TF_RETURN_IF_ERROR(CheckOptional("squares", inputs[kSquares], Shape({keys.dim_size(0)})));
    if (inputs[kCodes].num_elements() > 0) {
      TF_RETURN_IF_ERROR(CheckShape(kFunction, "centre", inputs[kCentre], Shape({length})));
    }
    if (!has_sketches_) return absl::OkStatus();
    TF_RETURN_IF_ERROR(AxesShape(inputs[kAxes], length).status());
    TF_RETURN_IF_ERROR(
        CheckShape(kFunction, "sketch_width", inputs[kSketchWidth], tensorflow::TensorShape()));
    return CheckShape(kFunction, "sketches", inputs[kSketches], Shape({-1}));
  }

  // They only save time, so a width that does not fit them just leaves them out.
  static void BindSketches(const Shapes& inputs, const Buffers& buffers, SearchArgs& args) {
    const Axes axes{Optional<float>(inputs, buffers, kAxes), inputs[kAxes].dim_size(1),
                    *Optional<int64_t>(inputs, buffers, kSketchWidth)};
    if (!axes.Fit(args.length)) return;
    if (inputs[kSketches].dim_size(0) < SketchesBytes(args.y_rows, axes.width)) return;
    args.axes = axes;
    args.sketches = Optional<uint8_t>(inputs, buffers, kSketches);
  }

  bool has_sketches_;
};

}  // namespace normops

#endif  // NORMOPS_OPS_SEARCH_H_
