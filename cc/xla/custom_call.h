// How an op is written into an XLA program: as a custom call named after the op, on row-major
// buffers, whose one attribute is the op's type and attributes as text.
#ifndef NORMOPS_XLA_CUSTOM_CALL_H_
#define NORMOPS_XLA_CUSTOM_CALL_H_

#include <string>
#include <string_view>

#include "cc/kernels/devices.h"

namespace normops {

inline constexpr char kCustomCallAttribute[] = "node";

// The same op gives the same text in every process, so XLA's caches and optimisers can match it.
std::string EncodeBackendConfig(const tensorflow::NodeDef& node);

// The op that a custom call's attribute stands for, or null. Each text is parsed once, and its op
// lasts as long as the process.
const Op* FindOp(std::string_view attribute);

}  // namespace normops

#endif  // NORMOPS_XLA_CUSTOM_CALL_H_
