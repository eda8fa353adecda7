#pragma once

#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "alias/effects.h"

namespace cleave {

/// Which values may share memory, and what that forbids.
///
/// LibTorch's AliasDb lumps all arguments, all weights and everything that enters a list into one set. One in-place
/// ReLU before a list append then counts as a write to every weight, and no such model could be cut.
struct Aliases {
  /// Values that may share memory, or hold one another, are in one family.
  struct Family {
    bool external = false;                 ///< The caller or the module can see it.
    bool mutated = false;                  ///< Some tensor or container of it is written to.
    bool carried = false;                  ///< A loop carries some of it. LibTorch then misses aliases.
    std::vector<std::size_t> data_writes;  ///< The positions of the writes to its tensors, ascending.
  };

  /// An attribute or a constant that holds tensors.
  struct Source {
    std::string name;  ///< Empty for a constant.
    c10::IValue value;
    jit::Value* copyable = nullptr;     ///< Its value in the graph, if a lasting copy could stand in for it.
    jit::Node* first_reader = nullptr;  ///< The first operator that computes on it, if possible not a dormant one.
  };

  /// Operators that work on the same storage, and so must run where it is.
  struct Group {
    std::vector<jit::Node*> nodes;
    std::vector<std::size_t> sources;
    bool on_caller = false;  ///< The storage is an argument's, or the host's.
  };

  std::unordered_map<const jit::Value*, std::size_t> family_of;  ///< For each value that can be written to.
  std::vector<Family> families;
  std::vector<Source> sources;
  std::vector<Group> groups;
  /// The positions at which autograd is turned on or off, or runs, ascending. No copy serves across one: a copy that
  /// was made without autograd would cut a gradient off.
  std::vector<std::size_t> autograd_events;
};

/// Follows every alias in near-linear time, and changes the access of each operand for which a copy will not do.
Aliases trace_aliases(const Program& program, Effects& effects);

/// Whether a copy of `value`, made just before `made`, is still true each time that `user` runs.
bool copy_holds(const Effects& effects, const Aliases& aliases, const jit::Value* value, const jit::Node* made,
                const jit::Node* user);

/// The node before which `value` is sent to `user`: the outermost loop in which it cannot change, or else `user`.
jit::Node* transfer_point(const Effects& effects, const Aliases& aliases, const jit::Value* value, jit::Node* user);

}  // namespace cleave
