// The signature of the mining losses, which retired.cc builds on too.
#ifndef NORMOPS_OPS_MINING_H_
#define NORMOPS_OPS_MINING_H_

#include <limits>
#include <string>

#include "cc/core/mining_args.h"
#include "cc/ops/point_sets.h"

namespace normops {

inline constexpr char kRule[] = "rule: {'semihard', 'hard', 'soft_hard', 'lifted'}";

class MiningSignature : public SignatureDefaults {
 public:
  static constexpr bool kHasGpuKernel = false;
  static constexpr char kFunction[] = "mining loss";

  absl::Status ReadAttrs(const Attrs& attrs) {
    TF_ASSIGN_OR_RETURN(dtype_, ReadDType(attrs, "T"));
    TF_ASSIGN_OR_RETURN(metric_, ReadMetric(kFunction, attrs));
    const std::string& rule = attrs["rule"].s();
    if (rule == "semihard") {
      rule_ = MiningRule::kSemiHard;
    } else if (rule == "hard") {
      rule_ = MiningRule::kHard;
    } else if (rule == "soft_hard") {
      rule_ = MiningRule::kSoftHard;
    } else if (rule == "lifted" && metric_ == MetricId::kEuclidean) {
      rule_ = MiningRule::kLifted;
    } else {
      return Invalid(kFunction, "rule is '", rule, "', which does not go with this metric");
    }
    return CheckComputeType(kFunction, "Tout", attrs["Tout"].type(), dtype_);
  }

 protected:
  // Those of the embeddings, the weights and the margin.
  static absl::StatusOr<Shapes> GradientShapes(const Shapes& inputs) {
    TF_ASSIGN_OR_RETURN(const Shape x, WithRank(kFunction, "embeddings", inputs[0], 2));
    const Shape rows({x.dim_size(0)}), scalar = tensorflow::TensorShape();
    if (x.dim_size(0) > std::numeric_limits<int32_t>::max()) {
      return Invalid(kFunction, "the batch has ", x.dim_size(0),
                     " samples, but must have fewer than 2^31");
    }
    TF_RETURN_IF_ERROR(CheckShape(kFunction, "labels", inputs[1], rows));
    TF_RETURN_IF_ERROR(CheckShape(kFunction, "weights", inputs[2], rows));
    TF_RETURN_IF_ERROR(CheckShape(kFunction, "margin", inputs[3], scalar));
    return Shapes{x, rows, scalar};
  }

  // For the outputs that have those shapes. Padding has weight 0, and so is absent.
  static int GradientAxis(InputAxis from, int gradient) {
    return from.input == 2 * gradient && gradient < 2 ? from.axis : kNoAxis;
  }

  MiningInputs BindInputs(const Shapes& inputs, const Buffers& buffers) const {
    const auto& in = buffers.inputs;
    return {dtype_,
            metric_,
            rule_,
            inputs[0].dim_size(0),
            inputs[0].dim_size(1),
            in[0],
            static_cast<const int64_t*>(in[1]),
            in[2],
            in[3]};
  }

 private:
  DType dtype_;
  MetricId metric_;
  MiningRule rule_;
};

class MiningLossV2 : public MiningSignature {
 public:
  static constexpr char kOp[] = "Normops>MiningLossV2";
  static constexpr int kFirstSkippableOutput = 1;

  absl::Status ReadAttrs(const Attrs& attrs) {
    saves_gradients_ = attrs["saves_gradients"].b();
    return MiningSignature::ReadAttrs(attrs);
  }
  absl::StatusOr<Shapes> OutputShapes(const Shapes& inputs) const {
    TF_ASSIGN_OR_RETURN(const Shapes gradients, GradientShapes(inputs));
    return Shapes{gradients[2], gradients[0], gradients[1], gradients[2]};
  }
  MiningArgs Bind(const Shapes& inputs, const Buffers& buffers) const {
    const auto& out = buffers.outputs;
    return {BindInputs(inputs, buffers), out[0], out[1], out[2], out[3], saves_gradients_};
  }
  int OutputAxis(InputAxis from, int output) const { return GradientAxis(from, output - 1); }

 protected:
  bool saves_gradients_;
};

}  // namespace normops

#endif  // NORMOPS_OPS_MINING_H_
