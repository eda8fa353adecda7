#pragma once

#include <cleave/plan.h>

#include <optional>

#include "ir/program.h"

namespace cleave {

/// One method of a split module, cut into segments that can run on different threads and in different processes.
/// The first is the entry, whose outputs are the arguments. The last is the exit, whose one output is the result.
struct ExecutionPlan {
  /// A value that goes from segment to segment.
  struct Slot {
    jit::Value* value;  ///< In the method, or in one of `bodies`.
    std::size_t maker = 0;
    std::optional<c10::IValue>
        fixed{};  ///< An attribute, which is the same for all requests, and which no segment makes.
  };

  struct Segment {
    std::string stage{};                  ///< Empty for what the method does between its stages.
    std::shared_ptr<jit::Graph> graph{};  ///< Without calls.
    std::vector<std::size_t> inputs{};
    std::vector<std::size_t> outputs{};
    std::vector<std::size_t> devices{};  ///< A stage's, as places in the plan: its own, then those with a copy of it.
    std::int64_t rank = 0;
    std::vector<std::size_t> after{};  ///< The segments whose outputs it takes, or whose work it must not overtake.
    bool in_turn = false;              ///< It draws, prints, or touches what outlasts the request and is written to.
    bool outputs_change = false;       ///< A later segment of its rank, or a later request, may write to one of them.

    /// Whether it asks an input for nothing but its shape, dtype and device.
    [[nodiscard]] bool only_looks_at(std::size_t input) const;
  };

  std::vector<Slot> slots;
  std::vector<Segment> segments;  ///< A stage is one, or several in a row.
  std::vector<std::shared_ptr<jit::Graph>> bodies;
  bool takes_gradients = false;  ///< Its segments then run one after another, as they pass on the gradient mode.
};

/// The attribute of a rank's file that makes its methods refuse to run, and the one that has the rank.
inline constexpr const char* kRankShardAttribute = "_cleave_share";
inline constexpr const char* kRankAttribute = "_cleave_rank";

/// The number of processes that a plan is for.
std::int64_t ranks_of(const Plan& plan);

/// The requests in flight that keep so many devices busy.
std::int64_t requests_to_fill(const Plan& plan, std::int64_t devices);

/// Without `by_rank`, every segment is rank 0's. With it, throws for a method that several processes cannot run alike.
ExecutionPlan make_execution_plan(const jit::Module& split, const Plan& plan, const std::string& method, bool by_rank);

}  // namespace cleave
