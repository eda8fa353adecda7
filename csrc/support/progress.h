#pragma once

#include <atomic>
#include <cstdint>
#include <string>
#include <thread>

#include "support/immovable.h"

namespace cleave {

/// From now on, long steps draw a bar while standard error is a terminal. A program that embeds Cleave gets none.
void allow_progress_bars();

/// Whether a file descriptor is a terminal that takes escape sequences.
bool is_terminal(int descriptor);

/// Shows a progress bar while it lives, and then erases it. Only one bar is drawn at a time: the first one started.
class Progress : Immovable {
 public:
  /// Without a `total`, the bar shows only that the step goes on.
  explicit Progress(std::string label, std::int64_t total = 0);

  void advance(std::int64_t amount = 1) { done_.fetch_add(amount, std::memory_order_relaxed); }

 private:
  void draw_until(const std::stop_token& stop) const;

  std::string label_;
  std::int64_t total_;
  std::atomic<std::int64_t> done_ = 0;
  std::jthread drawer_;  // Declared last, so that it is joined before the members that it reads are destroyed.
};

}  // namespace cleave
