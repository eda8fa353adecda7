#pragma once

#include <cleave/plan.h>

#include <functional>
#include <map>
#include <optional>
#include <set>

#include "ir/program.h"

namespace cleave {

/// One method of a split module, cut into segments that can run on different threads and in different processes.
/// The first is the entry, whose outputs are the arguments. The last is the exit, whose one output is the result.
struct ExecutionPlan {
  /// A value that a segment reads or makes. `maker` is the index of the segment that makes it.
  struct Slot {
    jit::Value* value;  ///< In the method, or in one of `bodies`.
    std::size_t maker = 0;
    std::optional<c10::IValue> fixed{};  ///< Set for a module attribute, which no segment makes.
  };

  struct Segment {
    std::string stage{};                  ///< The stage's name. Empty for the method's code between stages.
    std::shared_ptr<jit::Graph> graph{};  ///< The segment's code, with all calls inlined.
    std::vector<std::size_t> inputs{};
    std::vector<std::size_t> outputs{};
    std::vector<std::size_t> devices{};  ///< Indices into the plan's devices: the stage's own, then its replicas'.
    std::int64_t rank = 0;
    std::vector<std::size_t> after{};  ///< The segments whose outputs it takes, or whose work it must not overtake.
    bool in_turn = false;              ///< Runs in request order: it draws, prints, or uses state that changes.
    bool outputs_change = false;       ///< A later segment of its rank, or a later request, may write to an output.
    /// For a branch or a loop with stages inside: `graph` with the calls of those stages left in, and the device of
    /// each.
    std::shared_ptr<jit::Graph> with_calls{};
    std::map<jit::Function*, std::size_t> inner_stages{};

    /// Whether the segment reads only the shape, dtype and device of this input, and none of its data.
    [[nodiscard]] bool only_looks_at(std::size_t input) const;
  };

  std::vector<Slot> slots;
  std::vector<Segment> segments;  ///< Each stage becomes one segment, or several consecutive ones.
  std::vector<std::shared_ptr<jit::Graph>> bodies;
  bool takes_gradients = false;  ///< If so, segments run one at a time, as each hands its grad mode to the next.

  /// The devices that run any stage.
  [[nodiscard]] std::set<std::size_t> used_devices() const;
};

/// Attributes of a rank shard: the flag that makes its methods raise when called directly, and its rank.
inline constexpr const char* kRankShardAttribute = "_cleave_share";
inline constexpr const char* kRankAttribute = "_cleave_rank";

/// The number of processes that a plan is for.
std::int64_t ranks_of(const Plan& plan);

/// How many requests must be in flight to keep `devices` devices busy.
std::int64_t requests_to_fill(const Plan& plan, std::int64_t devices);

/// Without `by_rank`, all segments go to rank 0. With it, throws if running across ranks would change the behaviour.
ExecutionPlan make_execution_plan(const jit::Module& split, const Plan& plan, const std::string& method, bool by_rank);

/// Cuts a stage's nodes into consecutive pieces, before each node that needs an input which may arrive late. A stage
/// that computes one branch and then joins it with another can thus start on its own branch at once.
///
/// `must_wait(i)` is called for each read of the stage's input i, in order. It returns whether that input may arrive
/// later than all those that it was called for before.
std::vector<std::vector<jit::Node*>> pieces_of(jit::Graph& stage, const std::function<bool(std::size_t)>& must_wait);

/// Sets each segment's `after` and `in_turn`, so that any schedule which heeds them computes what the method does.
///
/// Another rank gets a copy of a value. So a segment that writes in place hands on anew what later segments will read
/// of it. Throws where copies would still miss a write.
void order_segments(ExecutionPlan& execution, const jit::Module& split);

}  // namespace cleave
