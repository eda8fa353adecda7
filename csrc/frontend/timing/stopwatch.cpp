#include "frontend/timing/stopwatch.h"

#include <ATen/core/grad_mode.h>

#include <algorithm>

#include "alias/operators.h"
#include "frontend/sizing/probe.h"
#include "ir/values.h"

namespace cleave {
namespace {

void add_time(Seconds& total, Seconds time) {
  total = std::max(total, 0.0) + time;
}

/// Whether more runs of an operator, on inputs of their own, change nothing else.
bool can_be_repeated(const jit::Node* node, const Effect& effect) {
  return !effect.side_effects && !is_undeclared(node) && !takes_gradient(node) && !at::GradMode::is_enabled() &&
         node->kind() != prim::CallMethod;
}

/// The inputs of an operator on the host, such that running it on them leaves the originals as they are.
jit::Stack private_inputs(const Effect& effect, const jit::Stack& stack) {
  jit::Stack inputs = stack;
  for (const Operand& operand : effect.operands) {
    if (operand.is_written()) {
      inputs[operand.argument()] =
          DeepCopy([](const at::Tensor& tensor) { return tensor.clone(); })(stack[operand.argument()]);
    }
  }
  return inputs;
}

jit::Stack inputs_on(c10::Device device, const jit::Node* node, const Effect& effect, const jit::Stack& stack) {
  jit::Stack moved;
  for (std::size_t i = 0; i < stack.size(); ++i) {
    const bool stays = std::ranges::any_of(effect.operands, [&](const Operand& operand) {
      return operand.holder == node && operand.offset == i && operand.access == Access::kHost;
    });
    moved.push_back(
        DeepCopy([&](const at::Tensor& tensor) { return stays ? tensor.clone() : tensor.to(device); })(stack[i]));
  }
  for (const std::size_t input : device_inputs(node, effect)) {
    moved[input] = device;
  }
  return moved;
}

}  // namespace

bool run_with_own_generator(NodeRunner& runner, jit::Node* node, jit::Stack& stack) {
  const ProbeOptions only_running{.with_autograd = at::GradMode::is_enabled(), .with_trials = false};
  return observe([&] { runner.run(node, stack); }, only_running).draws;
}

Stopwatch::Stopwatch(const Analysis& analysis, const std::vector<c10::Device>& devices, NodeRunner& runner)
    : runner_(runner) {
  for (const c10::Device device : devices) {
    lanes_.push_back({device, DeviceClock(device), IdVector<TaskId, Seconds>(analysis.graph.tasks.size(), -1)});
  }
}

void Stopwatch::run(TaskId task, jit::Node* node, const Effect& effect, jit::Stack& stack, bool draws) {
  for (Lane& lane : lanes_) {
    if (lane.device.is_cpu() || draws || effect.on_caller || takes_gradient(node)) {
      continue;
    }
    if (!time_elsewhere(lane, task, node, effect, stack) && !lane.replay.is_empty()) {
      replay(lane);  // The inputs that waited for it may have taken the room.
      time_elsewhere(lane, task, node, effect, stack);
    }
  }
  time_on_host(task, node, effect, stack, draws);
  for (Lane& lane : lanes_) {
    if (lane.replay.is_full()) {
      replay(lane);
    }
  }
}

void Stopwatch::time_on_host(TaskId task, jit::Node* node, const Effect& effect, jit::Stack& stack, bool draws) {
  const jit::Stack inputs = stack;
  const Seconds time = host_clock_.time([&] {
    if (draws) {
      run_with_own_generator(runner_, node, stack);
    } else {
      runner_.run(node, stack);
    }
  });
  for (Lane& lane : lanes_) {
    if (!lane.device.is_cpu()) {
      continue;
    }
    if (!draws && can_be_repeated(node, effect) && Replay::is_quick(time)) {
      lane.replay.add({task, node, private_inputs(effect, inputs), time});
    } else {
      add_time(lane.times[task], time);
    }
  }
}

/// Returns false if the device lacks the operator, or the room for it.
bool Stopwatch::time_elsewhere(Lane& lane, TaskId task, jit::Node* node, const Effect& effect,
                               const jit::Stack& stack) {
  try {
    jit::Stack inputs = inputs_on(lane.device, node, effect, stack);  // Held, so that freeing them is not timed.
    jit::Stack moved = inputs;
    const Seconds time = lane.clock.time([&] { runner_.run(node, moved); });
    if (can_be_repeated(node, effect) && Replay::is_quick(time)) {
      lane.replay.add({task, node, std::move(inputs), time});
    } else {
      add_time(lane.times[task], time);
    }
    return true;
  } catch (const std::exception&) {
    return false;
  }
}

void Stopwatch::replay(Lane& lane) {
  const at::NoGradGuard as_they_first_ran;
  for (const Replay::Call& call : lane.replay.finish(lane.clock, runner_)) {
    add_time(lane.times[call.task], call.time);
  }
}

std::vector<IdVector<TaskId, Seconds>> Stopwatch::finish() && {
  std::vector<IdVector<TaskId, Seconds>> times;
  for (Lane& lane : lanes_) {
    replay(lane);
    times.push_back(std::move(lane.times));
  }
  return times;
}

}  // namespace cleave
