#pragma once

#include <cstdint>

namespace cleave {

/// Asks the thread with this system id to stop its work, or takes that back. Any thread may call it.
void set_interrupted(std::int64_t thread, bool interrupted);

/// Throws if this thread was asked to stop, and goes on doing so: a step that catches errors cannot swallow it.
void check_interrupt();

}  // namespace cleave
