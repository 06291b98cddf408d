// Runs the custom calls of a compiled XLA program, on the same back ends as the OpKernels.
//
// It is written against XLA's C interface, since TensorFlow 2.19 does not ship the C++ one.
#include <algorithm>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <utility>

#include "cc/kernels/devices.h"
#include "cc/xla/custom_call.h"
#include "xla/ffi/api/c_api.h"
#include "xla/primitive_util.h"

// Every version exports it, but they declare it in different headers.
namespace xla::ffi {
const XLA_FFI_Api* GetXlaFfiApi();
}

namespace normops {
namespace {

// Each struct of the interface begins with its size, and a list of extensions.
template <class Struct, class... Fields>
Struct Versioned(Fields... fields) {
  return {sizeof(Struct), nullptr, fields...};
}

// Frees the error. The way to read its message differs between versions.
bool Failed(XLA_FFI_Error* error) {
  if (error == nullptr) return false;
  auto args = Versioned<XLA_FFI_Error_Destroy_Args>(error);
  xla::ffi::GetXlaFfiApi()->XLA_FFI_Error_Destroy(&args);
  return true;
}

absl::Status OnCpu(const XLA_FFI_CallFrame& frame, const Op& op, const Call& call) {
  int64_t threads = 0;
  auto count = Versioned<XLA_FFI_ThreadPool_NumThreads_Args>(frame.ctx, &threads);
  if (Failed(frame.api->XLA_FFI_ThreadPool_NumThreads(&count))) threads = 1;
  using Task = std::function<void()>;
  XLA_FFI_Task* const run_once = [](void* task) {
    (*std::unique_ptr<Task>(static_cast<Task*>(task)))();
  };
  const auto schedule = [&](Task task) {
    auto args =
        Versioned<XLA_FFI_ThreadPool_Schedule_Args>(frame.ctx, run_once, new Task(std::move(task)));
    if (Failed(frame.api->XLA_FFI_ThreadPool_Schedule(&args))) run_once(args.data);
  };
  return RunOnCpu(op, call, {std::max<int>(threads, 1), schedule});
}

#ifdef NORMOPS_CUDA_ARCHITECTURES
absl::Status OnGpu(const XLA_FFI_CallFrame& frame, const Op& op, const Call& call) {
  auto stream = Versioned<XLA_FFI_Stream_Get_Args>(frame.ctx, nullptr);
  if (Failed(frame.api->XLA_FFI_Stream_Get(&stream))) {
    return absl::InternalError("XLA has no stream");
  }
  constexpr size_t kAlignment = 16;
  auto scratch =
      Versioned<XLA_FFI_DeviceMemory_Allocate_Args>(frame.ctx, size_t{0}, kAlignment, nullptr);
  absl::Status status = RunOnGpu(op, call, stream.stream, [&](int64_t bytes) {
    scratch.size = bytes;
    return Failed(frame.api->XLA_FFI_DeviceMemory_Allocate(&scratch)) ? nullptr : scratch.data;
  });
  if (scratch.data != nullptr) {
    // The kernels may not have run yet: the allocator reuses it only later in this stream.
    auto release = Versioned<XLA_FFI_DeviceMemory_Free_Args>(frame.ctx, scratch.size, scratch.data);
    if (Failed(frame.api->XLA_FFI_DeviceMemory_Free(&release))) {
      status.Update(absl::InternalError("XLA could not free scratch memory"));
    }
  }
  return status;
}
#endif

size_t ElementBytes(XLA_FFI_DataType dtype) {
  return xla::primitive_util::ByteWidth(static_cast<xla::PrimitiveType>(dtype));
}

// The shapes were checked when the program was compiled.
Call CallOf(const XLA_FFI_CallFrame& frame) {
  const auto shape_of = [](const XLA_FFI_Buffer& buffer) {
    return Shape(absl::MakeConstSpan(buffer.dims, buffer.rank));
  };
  Call call;
  for (int64_t i = 0; i < frame.args.size; ++i) {
    const auto& buffer = *static_cast<const XLA_FFI_Buffer*>(frame.args.args[i]);
    call.AddInput(shape_of(buffer), buffer.data);
  }
  for (int64_t i = 0; i < frame.rets.size; ++i) {
    const auto& buffer = *static_cast<const XLA_FFI_Buffer*>(frame.rets.rets[i]);
    call.AddOutput(buffer.data, shape_of(buffer).num_elements() * ElementBytes(buffer.dtype));
  }
  return call;
}

const Op* OpOf(const XLA_FFI_Attrs& attrs) {
  if (attrs.size != 1 || attrs.types[0] != XLA_FFI_AttrType_STRING) return nullptr;
  const auto& text = *static_cast<const XLA_FFI_ByteSpan*>(attrs.attrs[0]);
  return FindOp({text.ptr, text.len});
}

template <absl::Status (*kRunOnDevice)(const XLA_FFI_CallFrame&, const Op&, const Call&)>
XLA_FFI_Error* Handle(XLA_FFI_CallFrame* frame) {
  // On registering a handler, XLA calls it to ask which version of the interface it speaks.
  if (frame->extension_start && frame->extension_start->type == XLA_FFI_Extension_Metadata) {
    auto& metadata =
        *reinterpret_cast<XLA_FFI_Metadata_Extension*>(frame->extension_start)->metadata;
    metadata.api_version = Versioned<XLA_FFI_Api_Version>(XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR);
    metadata.traits = 0;
    return nullptr;
  }
  const Op* const op = OpOf(frame->attrs);
  const absl::Status status = op ? kRunOnDevice(*frame, *op, CallOf(*frame))
                                 : absl::InternalError("a custom call of tf_normops is unreadable");
  if (status.ok()) return nullptr;
  const std::string message(status.message());
  auto error = Versioned<XLA_FFI_Error_Create_Args>(message.c_str(),
                                                    static_cast<XLA_FFI_Error_Code>(status.code()));
  return frame->api->XLA_FFI_Error_Create(&error);
}

void Register(std::string_view name, std::string_view platform, XLA_FFI_Handler* handler) {
  XLA_FFI_Handler_Bundle stages{};
  stages.execute = handler;
  auto args = Versioned<XLA_FFI_Handler_Register_Args>(
      XLA_FFI_ByteSpan{name.data(), name.size()},
      XLA_FFI_ByteSpan{platform.data(), platform.size()}, stages, XLA_FFI_Handler_Traits{0});
  if (Failed(xla::ffi::GetXlaFfiApi()->XLA_FFI_Handler_Register(&args))) {
    LOG(ERROR) << "XLA refused the handler of " << name << " for " << platform;
  }
}

[[maybe_unused]] const bool kRegistered = ForEachOpType([](const OpType& type) {
  Register(type.name, "Host", Handle<OnCpu>);
#ifdef NORMOPS_CUDA_ARCHITECTURES
  if (type.has_gpu_kernel) Register(type.name, "CUDA", Handle<OnGpu>);
#endif
});

}  // namespace
}  // namespace normops
