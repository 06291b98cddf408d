#include "cc/cpu/base/counters.h"

extern "C" int64_t tf_normops_streamed_tasks() { return normops::cpu::streamed_tasks; }
extern "C" int64_t tf_normops_screened_tasks() { return normops::cpu::screened_tasks; }
extern "C" void tf_normops_force_screen(bool forced) { normops::cpu::screen_is_forced = forced; }
