#pragma once

#include <cleave/plan.h>

namespace cleave {

/// Binds this thread to a device's cores, and gives its operators one thread for each. Throws if the process may not
/// use one of them. It also sets ATen's default for new threads, which the caller should put back.
void take_cores(const Plan::Device& device);

}  // namespace cleave
