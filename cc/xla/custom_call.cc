#include "cc/xla/custom_call.h"

#include <map>
#include <mutex>
#include <shared_mutex>

#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "xla/tsl/lib/strings/proto_serialization.h"

namespace normops {
namespace {

std::map<std::string, const OpType*>& TypesByName() {
  static auto& types = *new std::map<std::string, const OpType*>;
  return types;
}

[[maybe_unused]] const bool kListed =
    ForEachOpType([](const OpType& type) { TypesByName()[type.name] = &type; });

std::unique_ptr<const Op> Parse(std::string_view attribute) {
  std::string bytes;
  tensorflow::NodeDef node;
  if (!absl::Base64Unescape(attribute, &bytes) || !node.ParseFromString(bytes)) return nullptr;
  const auto type = TypesByName().find(node.op());
  return type == TypesByName().end() ? nullptr : type->second->Make(node).value_or(nullptr);
}

}  // namespace

std::string EncodeBackendConfig(const tensorflow::NodeDef& node) {
  tensorflow::NodeDef essence;
  essence.set_op(node.op());
  for (const auto& [name, value] : node.attr()) {
    if (!absl::StartsWith(name, "_")) (*essence.mutable_attr())[name] = value;
  }
  std::string bytes;
  tsl::SerializeToStringDeterministic(essence, &bytes);
  return absl::StrCat("{", kCustomCallAttribute, " = \"", absl::Base64Escape(bytes), "\"}");
}

const Op* FindOp(std::string_view attribute) {
  static std::shared_mutex mutex;
  static auto& ops = *new std::map<std::string, std::unique_ptr<const Op>, std::less<>>;
  {
    const std::shared_lock reading(mutex);
    if (const auto found = ops.find(attribute); found != ops.end()) return found->second.get();
  }
  const std::unique_lock writing(mutex);
  return ops.try_emplace(std::string(attribute), Parse(attribute)).first->second.get();
}

}  // namespace normops
