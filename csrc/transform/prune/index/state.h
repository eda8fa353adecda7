#pragma once

#include <cleave/dependency_index.h>
#include <fmt/ranges.h>

#include <map>
#include <unordered_set>

#include "alias/points_to.h"
#include "support/fail.h"
#include "support/text.h"

namespace cleave {

/// The nodes or the values that an index has, each with its name.
template <class T>
class Named {
 public:
  explicit Named(const char* kind) : kind_(kind) {}

  void add(T* item, std::string name) {
    while (!items_.try_emplace(name, item).second) {
      name += '\'';
    }
    names_[item] = std::move(name);
  }

  void erase(const T* item) {
    if (const auto found = names_.find(item); found != names_.end()) {
      items_.erase(found->second);
      names_.erase(found);
    }
  }

  [[nodiscard]] bool contains(const T* item) const { return names_.contains(item); }

  /// Throws unless the index has `item`. Never dereferences `item`, which may have been destroyed.
  void check(const T* item) const {
    if (!contains(item)) {
      fail("the index has no such {}\n  it was removed, or is a constant, or belongs to another graph", kind_);
    }
  }

  [[nodiscard]] const std::string& name(const T* item) const {
    check(item);
    return names_.at(item);
  }

  [[nodiscard]] T* at(const std::string& name) const {
    const auto found = items_.find(name);
    if (found == items_.end()) {
      const auto names = c10::fmap(items_, [](const auto& each) { return each.first; });
      fail("the index has no {} '{}'\n  the nearest are: {}", kind_, name, fmt::join(nearest(name, names), ", "));
    }
    return found->second;
  }

 private:
  const char* kind_;
  std::unordered_map<const T*, std::string> names_;
  std::unordered_map<std::string, T*> items_;
};

/// What the indexes of one graph's blocks share. Readers are not stored: the graph's use lists stay right under edits.
struct [[gnu::visibility("hidden")]] DependencyIndex::State {
  /// Names the program's nodes and values. `declared` are the arguments of the module's method.
  State(Program indexed, std::optional<jit::Module> of, std::vector<c10::Argument> declared);

  /// Calls `visit` on a node and on each of the index's nodes inside it.
  void for_each_within(Node* node, const std::function<void(Node*)>& visit) const;

  /// The operands that a node writes in place, in the module's present mode.
  [[nodiscard]] std::vector<Operand> writes_of(const Node* node) const;

  /// The values in which a write of this kind to `target` may show, and so also those whose writes may show in it.
  [[nodiscard]] std::vector<Value*> aliases_of(const Value* target, Write kind) const;

  /// Updates the points-to graph after a node's inputs or results have changed. For a block's return node, it updates
  /// the enclosing region; for an argument list, also the operators that take it.
  void reconnect(Node* node);

  /// The node behind a use. An operator's list of arguments counts as part of it.
  [[nodiscard]] Node* reader_of(const jit::Use& use) const;

  /// Adds an input to the graph, which takes over a value's uses, its name, and its being reserved.
  Value* turn_into_input(Value* value);

  /// Drops all that is noted of a value, or of a node with its results and its blocks.
  void forget(const Value* value);
  void forget(Node* node);

  Program program;
  std::optional<jit::Module> module;
  std::vector<c10::Argument> arguments;  ///< Of the module's method, without `self`.
  Named<Node> nodes{"node"};
  Named<Value> values{"value"};
  std::unordered_set<const jit::Block*> blocks;
  std::unordered_set<const Value*> reserved;
  KnownConstants constants;
  const std::unordered_set<const Value*> no_host_scalars;
  PointsToBuilder points_to;
  struct Connection {
    Effect effect;
    PointsToBuilder::Edges edges;
  };
  std::unordered_map<const Node*, Connection> connections;
  std::unordered_map<const Node*, std::size_t> draw_number;
  std::map<std::size_t, const Node*> draws;  ///< In program order.
};

/// The node attribute that lists the `unique()` numbers of cropped results, which an operator still has to make.
c10::Symbol cropped_results();

/// Whether `node` is `outer`, or inside it.
bool is_within(const jit::Node* node, const jit::Node* outer);

}  // namespace cleave
