#pragma once

#include <vector>

#include "frontend/analysis.h"
#include "frontend/timing/replay.h"

namespace cleave {

/// Times each operator on each device, over one run of the examples on the host.
class Stopwatch {
 public:
  Stopwatch(const Analysis& analysis, const std::vector<c10::Device>& devices, NodeRunner& runner);

  /// Runs an operator on the host, and on the other devices with copies of its inputs. One that `draws` random numbers
  /// runs only on the host, and leaves the user's generator as it was.
  void run(TaskId task, jit::Node* node, const Effect& effect, jit::Stack& stack, bool draws);

  /// For each device, each task's time over all its trips, or -1 if it never ran there.
  std::vector<IdVector<TaskId, Seconds>> finish() &&;

 private:
  /// What is measured on one device.
  struct Lane {
    c10::Device device;
    DeviceClock clock;
    IdVector<TaskId, Seconds> times;
    Replay replay{};
  };

  void time_on_host(TaskId task, jit::Node* node, const Effect& effect, jit::Stack& stack, bool draws);
  bool time_elsewhere(Lane& lane, TaskId task, jit::Node* node, const Effect& effect, const jit::Stack& stack);
  void replay(Lane& lane);

  NodeRunner& runner_;
  DeviceClock host_clock_{c10::kCPU};
  std::vector<Lane> lanes_;
};

/// Runs an operator in a way that leaves the user's generator as it was. Returns whether it may have drawn from it.
bool run_with_own_generator(NodeRunner& runner, jit::Node* node, jit::Stack& stack);

}  // namespace cleave
