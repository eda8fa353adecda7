#include <ATen/ops/zeros.h>

#include <algorithm>
#include <chrono>
#include <map>

#include "frontend/profiler.h"
#include "frontend/sizing/interpreter.h"
#include "frontend/timing/stopwatch.h"
#include "ir/values.h"
#include "support/fail.h"
#include "support/progress.h"

namespace cleave {
namespace {

constexpr std::size_t kRuns = 5;  // After one that warms up, and finds the operators that draw.
/// A quick model runs more often, as one hiccup of the machine could last for all of a few runs.
constexpr std::size_t kMostRuns = 51;
constexpr std::chrono::milliseconds kTimeForMoreRuns{250};
constexpr std::int64_t kSmallCopy = 64;
constexpr std::int64_t kLargeCopy = 8 << 20;

void run_examples(const Analysis& analysis, const std::vector<Inputs>& examples, const OperatorHook& hook) {
  Model scratch{analysis.graph, {}, IdVector<TaskId, std::set<Signature>>(analysis.graph.tasks.size())};
  for (std::size_t i = 0; i < examples.size(); ++i) {
    const MethodAnalysis& method = analysis.methods[i];
    try {
      record_run(analysis, method, examples[i], c10::kCPU, {.mode = RunMode::kData, .hook = hook}, scratch);
    } catch (const RunFailure& failure) {
      fail_on_example(analysis, method, examples[i], failure);
    }
  }
}

void refuse_uncopyable_state(const Analysis& analysis) {
  for (const TaskId task : analysis.nodes.ids()) {
    if (const jit::Node* node = analysis.nodes[task];
        node != nullptr && std::ranges::any_of(node->inputs(), is_uncopyable, &jit::Value::type)) {
      fail(
          "{} uses an object of a C++ class that cannot be copied, so profiling would change it\n  give the class "
          "def_pickle, or give the devices times, flops and bandwidth",
          analysis.graph.tasks[task].name);
    }
  }
}

}  // namespace

std::vector<IdVector<TaskId, Seconds>> time_operators(const Analysis& analysis, const std::vector<Inputs>& examples,
                                                      const std::vector<c10::Device>& devices) {
  refuse_uncopyable_state(analysis);
  std::map<TaskId, bool> draws;
  NodeRunner runner;
  std::int64_t calls = 0;
  std::optional<Progress> progress(std::in_place, "profiling");
  run_examples(analysis, examples, [&](TaskId task, jit::Node* node, const Effect& /*effect*/, jit::Stack& stack) {
    const bool drew = run_with_own_generator(runner, node, stack);
    draws[task] |= drew;
    ++calls;
  });
  Progress& timed = progress.emplace("profiling", calls * static_cast<std::int64_t>(kRuns));
  std::vector<std::vector<IdVector<TaskId, Seconds>>> runs;  // By run, and then by device.
  const auto deadline = std::chrono::steady_clock::now() + kTimeForMoreRuns;
  while (runs.size() < kRuns || (runs.size() < kMostRuns && std::chrono::steady_clock::now() < deadline)) {
    Stopwatch stopwatch(analysis, devices, runner);
    run_examples(analysis, examples, [&](TaskId task, jit::Node* node, const Effect& effect, jit::Stack& stack) {
      stopwatch.run(task, node, effect, stack, !draws.contains(task) || draws[task]);
      timed.advance(runs.size() < kRuns ? 1 : 0);
    });
    runs.push_back(std::move(stopwatch).finish());
  }
  std::vector<IdVector<TaskId, Seconds>> result(devices.size());
  std::vector<Seconds> times(runs.size());
  for (std::size_t device = 0; device < devices.size(); ++device) {
    for (const TaskId task : analysis.graph.tasks.ids()) {
      for (std::size_t run = 0; run < runs.size(); ++run) {
        times[run] = runs[run][device][task];
      }
      result[device].add(median(times));
    }
  }
  return result;
}

Link time_link(c10::Device from, c10::Device to) {
  const DeviceClock clock(to);
  const auto time_copy = [&](std::int64_t bytes) {
    const at::Tensor source = at::zeros({bytes}, at::kByte).to(from);
    std::vector<Seconds> times(kRuns);
    std::ranges::generate(times, [&] { return clock.time([&] { static_cast<void>(source.to(to)); }); });
    return median(times);
  };
  const Seconds latency = time_copy(kSmallCopy);
  for (std::int64_t bytes = kLargeCopy;; bytes /= 2) {  // The largest copy that both devices have room for.
    try {
      return {{}, {}, static_cast<double>(bytes) / std::max(time_copy(bytes) - latency, 1e-9), latency};
    } catch (const c10::OutOfMemoryError&) {
      if (bytes <= kSmallCopy) {
        throw;
      }
    }
  }
}

}  // namespace cleave
