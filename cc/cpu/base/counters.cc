#include "cc/cpu/base/counters.h"

extern "C" int64_t tf_normops_streamed_tasks() { return normops::cpu::streamed_tasks; }
extern "C" int64_t tf_normops_screened_tasks() { return normops::cpu::screened_tasks; }
extern "C" int64_t tf_normops_sketched_tasks() { return normops::cpu::sketched_tasks; }
extern "C" int64_t tf_normops_selected_searches() { return normops::cpu::selected_searches; }
extern "C" int64_t tf_normops_deep_searches() { return normops::cpu::deep_searches; }
extern "C" int64_t tf_normops_bfloat16_sweeps() { return normops::cpu::bfloat16_sweeps; }
extern "C" int64_t tf_normops_gradient_sweeps() { return normops::cpu::gradient_sweeps; }
extern "C" int64_t tf_normops_value_sweeps() { return normops::cpu::value_sweeps; }
extern "C" void tf_normops_force_screen(bool forced) { normops::cpu::screen_is_forced = forced; }
