#include "runtime/executor/cores.h"

#include <ATen/Parallel.h>
#include <sched.h>

#include "ir/in_parallel.h"
#include "support/fail.h"

namespace cleave {

void take_cores(const Plan::Device& device) {
  cpu_set_t wanted{};
  for (const std::int64_t core : device.cores) {
    CPU_SET(core, &wanted);
  }
  at::get_num_threads();  // Triggers ATen's lazy per-thread setup, which would otherwise undo the next line.
  at::set_num_threads(static_cast<int>(device.cores.size()));
  // OpenMP sets a thread's affinity when the thread starts, so each pool thread overrides its own afterwards.
  in_parallel(std::ssize(device.cores), 1,
              [&](std::int64_t /*first*/, std::int64_t /*last*/) { sched_setaffinity(0, sizeof(wanted), &wanted); });
  cpu_set_t given{};
  const bool is_bound =
      sched_setaffinity(0, sizeof(wanted), &wanted) == 0 && sched_getaffinity(0, sizeof(given), &given) == 0;
  for (const std::int64_t core : device.cores) {
    if (!is_bound || !CPU_ISSET(core, &given)) {
      fail("{} has core {}, which this process cannot use\n  plan with cores that lscpu and taskset list here",
           device.name, core);
    }
  }
}

}  // namespace cleave
