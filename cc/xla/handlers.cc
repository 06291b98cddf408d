// Runs the custom calls of a compiled XLA program, on the same back ends as the OpKernels.
#include <functional>
#include <string>
#include <string_view>
#include <utility>

#include "cc/kernels/devices.h"
#include "cc/xla/custom_call.h"
#include "xla/ffi/api/ffi.h"

namespace normops {
namespace {

namespace ffi = xla::ffi;

// Calls run(op, call). The shapes were checked when the program was compiled.
template <class Run>
ffi::Error Handle(ffi::RemainingArgs operands, ffi::RemainingRets results, std::string_view node,
                  Run run) {
  const Op* const op = FindOp(node);
  if (op == nullptr) return ffi::Error::Internal("a custom call of tf_normops is unreadable");
  Call call;
  for (size_t i = 0; i < operands.size(); ++i) {
    const ffi::AnyBuffer buffer = *operands.get<ffi::AnyBuffer>(i);
    call.AddInput(
        Shape(absl::MakeConstSpan(buffer.dimensions().begin(), buffer.dimensions().size())),
        buffer.untyped_data());
  }
  for (size_t i = 0; i < results.size(); ++i) {
    auto buffer = *results.get<ffi::AnyBuffer>(i);
    call.AddOutput(buffer->untyped_data(), buffer->size_bytes());
  }
  const absl::Status status = run(*op, call);
  return ffi::Error(static_cast<ffi::ErrorCode>(status.code()), std::string(status.message()));
}

auto CommonBinding() {
  return ffi::Ffi::Bind().RemainingArgs().RemainingRets().Attr<std::string_view>(
      kCustomCallAttribute);
}

ffi::Error HandleOnCpu(ffi::RemainingArgs operands, ffi::RemainingRets results,
                       std::string_view node, ffi::ThreadPool pool) {
  return Handle(operands, results, node, [&](const Op& op, const Call& call) {
    return RunOnCpu(op, call,
                    {std::max<int>(pool.num_threads(), 1),
                     [&](std::function<void()> task) { pool.Schedule(std::move(task)); }});
  });
}
XLA_FFI_DEFINE_HANDLER(kOnCpu, HandleOnCpu, CommonBinding().Ctx<ffi::ThreadPool>());

#ifdef NORMOPS_CUDA_ARCHITECTURES
ffi::Error HandleOnGpu(ffi::RemainingArgs operands, ffi::RemainingRets results,
                       std::string_view node, void* stream, ffi::ScratchAllocator scratch) {
  return Handle(operands, results, node, [&](const Op& op, const Call& call) {
    return RunOnGpu(op, call, stream,
                    [&](int64_t bytes) { return scratch.Allocate(bytes, 16).value_or(nullptr); });
  });
}
XLA_FFI_DEFINE_HANDLER(
    kOnGpu, HandleOnGpu,
    CommonBinding().Ctx<ffi::PlatformStream<void*>>().Ctx<ffi::ScratchAllocator>());
#endif

[[maybe_unused]] const bool kRegistered = ForEachOpType([](const OpType& type) {
  ffi::Ffi::RegisterStaticHandler(ffi::GetXlaFfiApi(), type.name, "Host", kOnCpu);
#ifdef NORMOPS_CUDA_ARCHITECTURES
  if (type.has_gpu_kernel)
    ffi::Ffi::RegisterStaticHandler(ffi::GetXlaFfiApi(), type.name, "CUDA", kOnGpu);
#endif
});

}  // namespace
}  // namespace normops
