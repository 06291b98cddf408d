// Runs the custom calls of a compiled XLA program, on the same back ends as the OpKernels.
#include <functional>
#include <string>
#include <string_view>
#include <utility>

#include "cc/cpu/pages.h"
#include "cc/kernels/devices.h"
#include "cc/ops/all.h"
#include "cc/xla/custom_call.h"
#include "xla/ffi/api/ffi.h"

namespace normops {
namespace {

namespace ffi = xla::ffi;

// Calls run(args). The shapes were checked when the call was compiled.
template <class Signature, class Run>
ffi::Error Bind(ffi::RemainingArgs operands, ffi::RemainingRets results, std::string_view attrs,
                Run run) {
  tensorflow::NodeDef node;
  Signature signature;
  if (!DecodeAttribute(attrs, node) || !ReadAttrsOf(node, signature).ok()) {
    return ffi::Error::Internal(std::string(Signature::kOp) + ": unreadable attributes");
  }
  Shapes inputs;
  Buffers buffers;
  for (size_t i = 0; i < operands.size(); ++i) {
    const ffi::AnyBuffer buffer = *operands.get<ffi::AnyBuffer>(i);
    inputs.emplace_back(
        absl::MakeConstSpan(buffer.dimensions().begin(), buffer.dimensions().size()));
    buffers.inputs.push_back(buffer.untyped_data());
  }
  for (size_t i = 0; i < results.size(); ++i) {
    buffers.outputs.push_back((*results.get<ffi::AnyBuffer>(i))->untyped_data());
  }
  const absl::Status status = run(signature.Bind(inputs, buffers));
  return ffi::Error(static_cast<ffi::ErrorCode>(status.code()), std::string(status.message()));
}

auto CommonBinding() {
  return ffi::Ffi::Bind().RemainingArgs().RemainingRets().Attr<std::string_view>(
      kCustomCallAttribute);
}

template <class Signature>
ffi::Error HandleOnCpu(ffi::RemainingArgs operands, ffi::RemainingRets results,
                       std::string_view attrs, ffi::ThreadPool pool) {
  for (size_t i = 0; i < results.size(); ++i) {
    auto result = *results.get<ffi::AnyBuffer>(i);
    cpu::PreferHugePages(result->untyped_data(), result->size_bytes());
  }
  return Bind<Signature>(operands, results, attrs, [&](const auto& args) {
    const auto schedule = [&](std::function<void()> task) { pool.Schedule(std::move(task)); };
    return RunOnCpu(Signature::kOp, args, {std::max<int>(pool.num_threads(), 1), schedule});
  });
}

#define NORMOPS_HANDLE_ON_CPU(Signature)                              \
  XLA_FFI_DEFINE_HANDLER(k##Signature##OnCpu, HandleOnCpu<Signature>, \
                         CommonBinding().Ctx<ffi::ThreadPool>());     \
  XLA_FFI_REGISTER_HANDLER(ffi::GetXlaFfiApi(), Signature::kOp, "Host", k##Signature##OnCpu);
NORMOPS_FOR_EACH_SIGNATURE(NORMOPS_HANDLE_ON_CPU)

#ifdef NORMOPS_CUDA_ARCHITECTURES
template <class Signature>
ffi::Error HandleOnGpu(ffi::RemainingArgs operands, ffi::RemainingRets results,
                       std::string_view attrs, void* stream, ffi::ScratchAllocator scratch) {
  return Bind<Signature>(operands, results, attrs, [&](const auto& args) {
    return RunOnGpu(Signature::kOp, args, stream,
                    [&](int64_t bytes) { return scratch.Allocate(bytes, 16).value_or(nullptr); });
  });
}

#define NORMOPS_HANDLE_ON_GPU(Signature)                                               \
  XLA_FFI_DEFINE_HANDLER(                                                              \
      k##Signature##OnGpu, HandleOnGpu<Signature>,                                     \
      CommonBinding().Ctx<ffi::PlatformStream<void*>>().Ctx<ffi::ScratchAllocator>()); \
  XLA_FFI_REGISTER_HANDLER(ffi::GetXlaFfiApi(), Signature::kOp, "CUDA", k##Signature##OnGpu);
NORMOPS_FOR_EACH_SIGNATURE(NORMOPS_HANDLE_ON_GPU)
#endif

}  // namespace
}  // namespace normops
