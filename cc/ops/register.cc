#include "cc/ops/register.h"

#include <vector>

#include "tensorflow/core/framework/shape_inference.h"

namespace normops {
namespace {

struct Registry {
  static Registry& Get() {
    static Registry registry;
    return registry;
  }

  std::vector<const OpType*> types;
  std::vector<void (*)(const OpType&)> visitors;
};

}  // namespace

bool AddOpType(const OpType& type) {
  Registry::Get().types.push_back(&type);
  for (const auto visit : Registry::Get().visitors) visit(type);
  return true;
}

bool ForEachOpType(void (*visit)(const OpType&)) {
  Registry::Get().visitors.push_back(visit);
  for (const OpType* type : Registry::Get().types) visit(*type);
  return true;
}

absl::StatusOr<std::unique_ptr<const Op>> OpType::Make(const tensorflow::NodeDef& node) const {
  return make(Attrs([&](const char* attr) {
    const auto found = node.attr().find(attr);
    return found == node.attr().end() ? nullptr : &found->second;
  }));
}

absl::Status InferShapes(const OpType& type, tensorflow::shape_inference::InferenceContext* c) {
  TF_ASSIGN_OR_RETURN(const auto op,
                      type.make(Attrs([c](const char* name) { return c->GetAttr(name); })));
  Shapes inputs(c->num_inputs());
  for (int i = 0; i < c->num_inputs(); ++i) {
    TF_RETURN_IF_ERROR(
        Shape::BuildPartialTensorShape(c->ShapeHandleToProto(c->input(i)), &inputs[i]));
  }
  TF_ASSIGN_OR_RETURN(const Shapes outputs, op->OutputShapes(inputs));
  for (int i = 0; i < c->num_outputs(); ++i) {
    tensorflow::shape_inference::ShapeHandle output;
    TF_RETURN_IF_ERROR(c->MakeShapeFromPartialTensorShape(outputs[i], &output));
    if (type.keeps_shape && i == 0) TF_RETURN_IF_ERROR(c->Merge(c->input(0), output, &output));
    c->set_output(i, output);
  }
  return absl::OkStatus();
}

}  // namespace normops
