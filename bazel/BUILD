config_setting(
    name = "werror",
    define_values = {"normops_werror": "true"},
    visibility = ["//visibility:public"],
)

exports_files(["exports.lds"])
