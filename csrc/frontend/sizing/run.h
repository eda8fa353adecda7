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

/// What the example gives each tensor, integer and flag of a method. Tensors have no data. A value is left out if it
/// depends on a count.
using ExampleValues = std::unordered_map<const jit::Value*, c10::IValue>;

struct RunOptions {
  RunMode mode = RunMode::kShapes;
  OperatorHook hook{};
  double share = 1;             ///< Each count that is not the example's own is taken at this share of its bound.
  TaskId only = kNone<TaskId>;  ///< If set, `share` is for this task alone.
  bool fills_masks = false;     ///< With kFullCounts: `any` and `sum` too find every element of a mask set.
  /// The method is called until its state repeats or it fails, but at most this often. The last call is recorded.
  int most_calls = 1;
  ExampleValues* values = nullptr;  ///< If set, the run fills it.
};

struct RunSummary {
  std::map<TaskId, std::int64_t> bounds{};  ///< The tasks whose counts were taken at a bound.
  bool has_counts = false;
  bool counts_steer = false;  ///< A number that follows from a count reached an operator or a branch.
  bool is_steady = true;      ///< No further call would be unlike all those that were made.
  int calls = 0;
  int largest_call = 1;  ///< The first of the calls that took the most memory, counted from 1.
};

/// Why a run stopped.
struct RunFailure : std::runtime_error {
  RunFailure(TaskId at, const std::string& cause) : std::runtime_error(cause), task(at) {}
  TaskId task;
};

}  // namespace cleave
