#pragma once

#include <cleave/inputs.h>

#include <set>

#include "frontend/sizing.h"

namespace cleave {

enum class RunMode : std::uint8_t {
  kShapes,  ///< Tensors are meta tensors.
  kData,    ///< Tensors are real, on the host, and each is freed after its last use.
};

/// Why a run stopped.
struct RunFailure : std::runtime_error {
  RunFailure(TaskId at, const std::string& cause) : std::runtime_error(cause), task(at) {}
  TaskId task;
};

/// Throws the error for a run on real tensors that failed.
[[noreturn]] void fail_on_example(const Analysis& analysis, const MethodAnalysis& method, const Inputs& example,
                                  const RunFailure& failure);

/// Runs one operator on real tensors, in place of the interpreter, and replaces its inputs with its outputs.
using OperatorHook = std::function<void(TaskId, jit::Node*, const Effect&, jit::Stack&)>;

/// Runs a method on a copy of its module's state and of `inputs`, which start with `self`, and appends the values
/// and steps to `sized`. Branches that other inputs may take run too, on shapes. Throws RunFailure.
/// Returns the tasks whose sizes are upper bounds.
std::set<TaskId> record_run(const Analysis& analysis, const MethodAnalysis& method, const Inputs& inputs,
                            c10::Device caller, RunMode mode, Model& sized, const OperatorHook& hook = {});

}  // namespace cleave
