workspace(name = "tf_normops")

load("//bazel:repositories.bzl", "builtin_rules_stub", "cuda_repository", "highway_repository", "tensorflow_repository")

# Bazel would otherwise download these three, though only its native C++ rules are used.
builtin_rules_stub(name = "bazel_skylib")

builtin_rules_stub(name = "rules_cc")

builtin_rules_stub(name = "rules_python")

tensorflow_repository(name = "tensorflow")

highway_repository(name = "highway")

cuda_repository(name = "cuda")
