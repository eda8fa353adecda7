#pragma once

#include <functional>
#include <map>
#include <stdexcept>

#include "frontend/analysis.h"

/// What one run of a method is given, and what it finds, when it is sized.
namespace cleave {

enum class RunMode : std::uint8_t {
  kShapes,      ///< Tensors are meta tensors.
  kData,        ///< Tensors are real, on the host, and each is freed after its last use.
  kFullCounts,  ///< As kData, but masks, `nonzero` and NMS select as many elements as their bounds allow.
};

/// Runs one operator on real tensors, in place of the interpreter, and replaces its inputs with its outputs.
using OperatorHook = std::function<void(TaskId, jit::Node*, const Effect&, jit::Stack&)>;

struct RunOptions {
  RunMode mode = RunMode::kShapes;
  OperatorHook hook{};
  double share = 1;  ///< Each count that is not the example's own is taken at this share of its bound.
  /// The method is called until its state and its sizes repeat, but at most this often. The last call is recorded.
  int most_calls = 1;
};

struct RunSummary {
  std::map<TaskId, std::int64_t> bounds{};  ///< The tasks whose counts were taken at a bound.
  bool has_counts = false;
  bool counts_steer = false;  ///< A number that follows from a count reached an operator or a branch.
  bool is_steady = true;      ///< The next call would be like the one that was recorded.
};

/// Why a run stopped.
struct RunFailure : std::runtime_error {
  RunFailure(TaskId at, const std::string& cause) : std::runtime_error(cause), task(at) {}
  TaskId task;
  int calls_before = 0;  ///< How many calls went well.
};

}  // namespace cleave
