#include "frontend/timing/replay.h"

#include <numeric>

#include "ir/values.h"

namespace cleave {
namespace {

constexpr Seconds kLongestQuickTime = 5e-4;
/// A longer run of operators would no longer find its inputs in the caches, where a real call has just put them.
constexpr Seconds kLongestReplay = 5e-4;
constexpr Bytes kMostBytesHeld = Bytes{256} << 20;

/// Each call's share of the time that they take in one go.
std::vector<Seconds> time_together(const std::vector<Replay::Call>& calls, const DeviceClock& clock,
                                   NodeRunner& runner) {
  torch::jit::Stack stack;
  const auto run = [&](const Replay::Call& call) {
    stack = call.inputs;
    runner.run(call.node, stack);
    stack.clear();
  };
  const auto run_all = [&] {
    for (const Replay::Call& call : calls) {
      run(call);
    }
  };
  run_all();  // To warm up.
  const Seconds together = clock.time(run_all);
  std::vector<Seconds> times;
  times.reserve(calls.size());
  for (const Replay::Call& call : calls) {
    times.push_back(clock.time([&] { run(call); }));
  }
  const Seconds apart = std::accumulate(times.begin(), times.end(), 0.0);
  for (Seconds& time : times) {
    time = apart > 0 ? together * time / apart : together / static_cast<double>(times.size());
  }
  return times;
}

}  // namespace

bool Replay::is_quick(Seconds time) {
  return time < kLongestQuickTime;
}

void Replay::add(Call call) {
  time_ += call.time;
  for (const c10::IValue& input : call.inputs) {
    for_each_tensor(input, [&](const at::Tensor& tensor) {
      bytes_ += is_plain(tensor) ? static_cast<Bytes>(tensor.storage().nbytes()) : 0;
    });
  }
  calls_.push_back(std::move(call));
}

bool Replay::is_full() const {
  return time_ >= kLongestReplay || bytes_ >= kMostBytesHeld;
}

std::vector<Replay::Call> Replay::finish(const DeviceClock& clock, NodeRunner& runner) {
  std::vector<Call> calls = std::exchange(*this, {}).calls_;
  try {
    const std::vector<Seconds> times = time_together(calls, clock, runner);
    for (std::size_t at = 0; at < calls.size(); ++at) {
      calls[at].time = times[at];
    }
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the times of the first run are the best there are.
  }
  return calls;
}

}  // namespace cleave
