// How an op is written into an XLA program: as a custom call named after the op, on row-major
// buffers, whose one attribute is the op's attributes.
#ifndef NORMOPS_XLA_CUSTOM_CALL_H_
#define NORMOPS_XLA_CUSTOM_CALL_H_

#include <string>
#include <string_view>

#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "tensorflow/core/framework/node_def.pb.h"
#include "xla/tsl/lib/strings/proto_serialization.h"

namespace normops {

inline constexpr char kCustomCallAttribute[] = "attrs";

// The same op gives the same text in every process, so XLA's caches and optimisers can match it.
inline std::string EncodeBackendConfig(const tensorflow::NodeDef& node) {
  tensorflow::NodeDef attrs_only;
  for (const auto& [name, value] : node.attr()) {
    if (!absl::StartsWith(name, "_")) (*attrs_only.mutable_attr())[name] = value;
  }
  std::string bytes;
  tsl::SerializeToStringDeterministic(attrs_only, &bytes);
  return absl::StrCat("{", kCustomCallAttribute, " = \"", absl::Base64Escape(bytes), "\"}");
}

inline bool DecodeAttribute(std::string_view attribute, tensorflow::NodeDef& node) {
  std::string bytes;
  return absl::Base64Unescape(attribute, &bytes) && node.ParseFromString(bytes);
}

}  // namespace normops

#endif  // NORMOPS_XLA_CUSTOM_CALL_H_
