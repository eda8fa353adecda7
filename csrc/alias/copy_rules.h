#pragma once

#include <string>
#include <vector>

#include "alias/alias_analysis.h"
#include "alias/points_to.h"

namespace cleave {

/// Where a copy on another device may stand in for a tensor, and where only the original will do.
///
/// A copy differs from its original in one way: they do not see each other's writes. So an operand must be the original
/// if it is written to, or if a view of it is still around when something writes; and then so must all that it may be a
/// view of.
///
///   y = linear(x)   v = y[0]   v.add_(1)   return y.sum()
///
/// Here `linear`, the `select` and `add_` form a group on the storage of y. `sum` may take a copy made after the write.
struct CopyRules {
  /// An attribute or a constant that holds tensors.
  struct Source {
    std::string name;  ///< Empty for a constant.
    c10::IValue value;
    jit::Value* copyable = nullptr;     ///< Its value in the graph, if a cached copy could stand in for it.
    jit::Node* first_reader = nullptr;  ///< The first operator that computes on it, if possible not a dormant one.
  };

  /// Operators that work on the same storage, and so must run where it is.
  struct Group {
    std::vector<jit::Node*> nodes;
    std::vector<std::size_t> sources;
    bool on_caller = false;  ///< The storage is an argument's, or the host's.
  };

  std::vector<Source> sources;
  std::vector<Group> groups;
  /// The positions at which autograd is turned on or off, or runs, ascending. No copy serves across one: a copy that
  /// was made without autograd would cut a gradient off.
  std::vector<std::size_t> autograd_events;
};

/// Also changes the access of each operand in `effects` for which a copy will not do.
CopyRules find_copy_rules(const Program& program, Effects& effects, const AliasAnalysis& aliases);

/// One method, and all that is known of it without running it.
struct AnalyzedProgram {
  explicit AnalyzedProgram(Program source)
      : program(std::move(source)),
        effects(find_effects(program)),
        aliases(program, effects),
        copies(find_copy_rules(program, effects, aliases)) {}

  Program program;
  Effects effects;
  AliasAnalysis aliases;
  CopyRules copies;
};

/// Whether a copy of `value`, made just before the node `made`, is still up to date each time that `user` runs.
bool copy_holds(const AnalyzedProgram& method, const jit::Value* value, const jit::Node* made, const jit::Node* user);

/// The node before which `value` is sent to `user`: the outermost loop in which it cannot change, or else `user`.
jit::Node* transfer_point(const AnalyzedProgram& method, const jit::Value* value, jit::Node* user);

/// Keeps results that view one another, or an argument, from being made of separate copies.
///
/// For `y = f(x); return y, y[0]`, the `select` gets `follows_base`: it views `y` itself, wherever that is, and not a
/// copy on its own device. `results_share` then says that the two must go to the caller together.
void keep_results_shared(const Program& program, const PointsToGraph& graph, Effects& effects);

}  // namespace cleave
