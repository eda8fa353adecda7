#include "support/progress.h"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <utility>

namespace cleave {
namespace {

constexpr int kCells = 24;
constexpr std::chrono::milliseconds kFrame{100};

std::atomic<bool> allowed = false;
std::atomic<bool> drawing = false;

void redraw(const std::string& line) {
  static_cast<void>(std::fputs(("\r" + line + "\x1b[K").c_str(), stderr));
}

}  // namespace

void allow_progress_bars() {
  allowed = true;
}

bool is_terminal(int descriptor) {
  const char* kind = std::getenv("TERM");
  return ::isatty(descriptor) != 0 && (kind == nullptr || std::string_view(kind) != "dumb");
}

Progress::Progress(std::string label, std::int64_t total) : label_(std::move(label)), total_(total) {
  if (allowed && is_terminal(STDERR_FILENO) && !drawing.exchange(true)) {
    drawer_ = std::jthread([this](const std::stop_token& stop) { draw_until(stop); });
  }
}

void Progress::draw_until(const std::stop_token& stop) const {
  const auto start = std::chrono::steady_clock::now();
  std::mutex mutex;
  std::condition_variable_any never;
  std::unique_lock lock(mutex);
  for (int frame = 0; frame == 0 || !stop.stop_requested(); ++frame) {
    const double share = total_ > 0 ? std::min(static_cast<double>(done_) / static_cast<double>(total_), 1.0) : 0;
    const std::string bar = total_ > 0 ? std::string(static_cast<std::size_t>(share * kCells), '#')
                                       : std::string(frame % (kCells - 2), '.') + "###";
    const auto spent = std::chrono::duration_cast<std::chrono::seconds>(std::chrono::steady_clock::now() - start);
    redraw(fmt::format("{:<9} [{:.<{}}] {:>4} {} s", label_, bar, kCells,
                       total_ > 0 ? fmt::format("{:.0f}%", 100 * share) : "", spent.count()));
    never.wait_for(lock, stop, kFrame, [] { return false; });
  }
  redraw("");
  drawing = false;
}

}  // namespace cleave
