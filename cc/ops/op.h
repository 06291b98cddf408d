// Any op, as the OpKernel and XLA see it.
#ifndef NORMOPS_OPS_OP_H_
#define NORMOPS_OPS_OP_H_

#include <functional>
#include <memory>

#include "cc/cpu/backend.h"
#include "cc/ops/signature.h"
#include "tensorflow/core/framework/node_def.pb.h"

#ifdef NORMOPS_CUDA_ARCHITECTURES
#include "cc/cuda/backend.h"
#endif

namespace normops {

class Op;

// The constants of a signature, which signature.h explains.
struct OpType {
  // The op of a node of this type, or what is wrong with its attributes.
  absl::StatusOr<std::unique_ptr<const Op>> Make(const tensorflow::NodeDef& node) const;

  const char* name;
  bool has_gpu_kernel, keeps_shape;
  int reusable_input, reusing_output, first_skippable_output;
  double (*padding)(int input);
  absl::StatusOr<std::unique_ptr<const Op>> (*make)(const Attrs& attrs);
};

// A signature that has read its attributes, joined to the back ends.
class Op {
 public:
  virtual ~Op() = default;

  virtual const OpType& type() const = 0;
  virtual absl::StatusOr<Shapes> OutputShapes(const Shapes& inputs) const = 0;
  virtual int OutputAxis(InputAxis from, int output) const = 0;
  virtual void Run(const Shapes& inputs, const Buffers& buffers,
                   const cpu::ThreadPool& pool) const = 0;
#ifdef NORMOPS_CUDA_ARCHITECTURES
  virtual cuda::Error Run(const Shapes& inputs, const Buffers& buffers,
                          const cuda::Device& device) const = 0;
#endif
};

// Each visitor is called with each type, whichever is added first: both are added by static
// initialisers, whose order across files is not defined. They return a value to initialise with.
bool AddOpType(const OpType& type);
bool ForEachOpType(void (*visit)(const OpType&));

}  // namespace normops

#endif  // NORMOPS_OPS_OP_H_
