#include <ATen/core/grad_mode.h>
#include <ATen/ops/zeros.h>

#include <algorithm>
#include <chrono>
#include <map>

#include "alias/operators.h"
#include "frontend/profiler.h"
#include "frontend/sizing/interpreter.h"
#include "frontend/sizing/node_runner.h"
#include "frontend/sizing/probe.h"
#include "ir/values.h"
#include "support/fail.h"
#include "support/progress.h"

namespace cleave {
namespace {

constexpr std::size_t kRuns = 5;  // After one that warms up, and finds the operators that draw.
constexpr std::int64_t kSmallCopy = 64;
constexpr std::int64_t kLargeCopy = 8 << 20;

template <class Call>
Seconds time_of(const Call& call) {
  const auto start = std::chrono::steady_clock::now();
  call();
  return std::chrono::duration<Seconds>(std::chrono::steady_clock::now() - start).count();
}

ProbeOptions only_running() {
  return {.with_autograd = at::GradMode::is_enabled(), .with_trials = false};
}

Seconds median(std::vector<Seconds> times) {
  std::ranges::sort(times);
  return times[times.size() / 2];
}

/// Times calls up to the end of the work that they queue on a device.
class DeviceClock {
 public:
  explicit DeviceClock(c10::Device device) : token_(at::zeros({1}).to(device)) {
    std::vector<Seconds> idle(kRuns);
    std::ranges::generate(idle, [&] { return time_of([&] { wait(); }); });
    wait_time_ = median(idle);
  }

  template <class Call>
  [[nodiscard]] Seconds time(const Call& call) const {
    wait();
    return std::max(0.0, time_of([&] {
                           call();
                           wait();
                         }) - wait_time_);
  }

 private:
  /// A copy to the host waits for what was queued before it, on any backend.
  void wait() const { static_cast<void>(token_.is_cpu() ? token_ : token_.cpu()); }

  at::Tensor token_;
  Seconds wait_time_ = 0;
};

/// Times each operator on each device, over one run of the examples.
class Stopwatch {
 public:
  Stopwatch(const Analysis& analysis, const std::vector<c10::Device>& devices)
      : devices_(devices), times_(devices.size(), IdVector<TaskId, Seconds>(analysis.graph.tasks.size(), -1)) {
    for (const c10::Device device : devices) {
      clocks_.emplace_back(device);
    }
  }

  /// An operator that may draw random numbers runs under `observe`, which leaves the user's generator as it was.
  void run(TaskId task, jit::Node* node, const Effect& effect, jit::Stack& stack, bool draws) {
    for (std::size_t at = 0; at < devices_.size(); ++at) {
      if (!devices_[at].is_cpu() && !draws && !effect.on_caller && !takes_gradient(node)) {
        time_elsewhere(at, task, node, effect, stack);
      }
    }
    const Seconds time = time_of([&] {
      if (draws) {
        static_cast<void>(observe([&] { runner_.run(node, stack); }, only_running()));
      } else {
        runner_.run(node, stack);
      }
    });
    for (std::size_t at = 0; at < devices_.size(); ++at) {
      if (devices_[at].is_cpu()) {
        add(at, task, time);
      }
    }
  }

  [[nodiscard]] Seconds time(std::size_t device, TaskId task) const { return times_[device][task]; }

 private:
  void add(std::size_t device, TaskId task, Seconds time) {
    times_[device][task] = std::max(times_[device][task], 0.0) + time;
  }

  void time_elsewhere(std::size_t at, TaskId task, jit::Node* node, const Effect& effect, const jit::Stack& stack) {
    try {
      jit::Stack moved;
      for (std::size_t i = 0; i < stack.size(); ++i) {
        const bool stays = std::ranges::any_of(effect.operands, [&](const Operand& operand) {
          return operand.holder == node && operand.offset == i && operand.access == Access::kHost;
        });
        moved.push_back(DeepCopy(
            [&](const at::Tensor& tensor) { return stays ? tensor.clone() : tensor.to(devices_[at]); })(stack[i]));
      }
      for (const std::size_t input : device_inputs(node, effect)) {
        moved[input] = devices_[at];
      }
      const jit::Stack held = moved;  // So that freeing the copies is not timed.
      add(at, task, clocks_[at].time([&] { runner_.run(node, moved); }));
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the device lacks the operator, or the room.
    }
  }

  const std::vector<c10::Device>& devices_;
  std::vector<DeviceClock> clocks_;
  std::vector<IdVector<TaskId, Seconds>> times_;
  NodeRunner runner_;
};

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
    const bool drew = observe([&] { runner.run(node, stack); }, only_running()).draws;
    draws[task] |= drew;
    ++calls;
  });
  Progress& timed = progress.emplace("profiling", calls * static_cast<std::int64_t>(kRuns));
  std::vector<Stopwatch> runs;
  for (std::size_t run = 0; run < kRuns; ++run) {
    Stopwatch& stopwatch = runs.emplace_back(analysis, devices);
    run_examples(analysis, examples, [&](TaskId task, jit::Node* node, const Effect& effect, jit::Stack& stack) {
      stopwatch.run(task, node, effect, stack, !draws.contains(task) || draws[task]);
      timed.advance();
    });
  }
  std::vector<IdVector<TaskId, Seconds>> result(devices.size());
  std::vector<Seconds> times(kRuns);
  for (std::size_t device = 0; device < devices.size(); ++device) {
    for (const TaskId task : analysis.graph.tasks.ids()) {
      std::transform(runs.begin(), runs.end(), times.begin(),
                     [&](const Stopwatch& run) { return run.time(device, task); });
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
  return {{}, {}, static_cast<double>(kLargeCopy) / std::max(time_copy(kLargeCopy) - latency, 1e-9), latency};
}

}  // namespace cleave
