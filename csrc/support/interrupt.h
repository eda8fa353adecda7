#pragma once

#include <cstdint>

namespace cleave {

/// Sets or clears a request that the thread with this `gettid` stop its work. Any thread may call it.
void set_interrupted(std::int64_t thread, bool interrupted);

/// Throws if this thread was asked to stop. The request stays set, so code that catches the error cannot swallow it.
void check_interrupt();

}  // namespace cleave
