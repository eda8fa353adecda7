#pragma once

#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "graph/task_graph.h"
#include "ir/constant_propagation.h"
#include "ir/lists.h"

namespace cleave {

/// How a node must get one of its inputs.
enum class Access : std::uint8_t {
  kAsItIs,    ///< From any device: it is no tensor, or the node does not compute on it.
  kCopy,      ///< On the node's device, where a copy will do.
  kOriginal,  ///< In its own storage. The node runs wherever that is.
  kHost,      ///< On the host.
};

/// What a node may change through one of its inputs.
enum class Write : std::uint8_t {
  kNone,
  kContainer,  ///< Which elements a list, a dict or an object has, and none of the tensors among them.
  kData,       ///< A tensor, or the tensors in a container.
};

/// An input of a node, or an element of one of its argument lists.
struct Operand {
  jit::Node* holder;
  std::size_t offset;
  Access access = Access::kAsItIs;
  Write write = Write::kNone;
  bool viewed = false;  ///< A result may share its storage.
  /// The write is a norm's update of its running statistics, which schemas do not declare.
  bool updates_statistics = false;
  /// That update is off in the module's present mode. A split allows for it anyway, as a user may call `train`.
  bool is_idle = false;

  [[nodiscard]] bool is_written() const { return write != Write::kNone; }
  [[nodiscard]] bool is_written_now() const { return is_written() && !is_idle; }
  [[nodiscard]] jit::Value* value() const { return holder->input(offset); }
  /// The operand's index among the node's inputs, or the index of the argument list that holds it.
  [[nodiscard]] std::size_t argument() const {
    return holder->kind() == c10::prim::ListConstruct ? holder->output()->uses()[0].offset : offset;
  }
};

/// What one node reads, writes and disturbs.
struct Effect {
  TaskKind kind = TaskKind::kHost;
  std::vector<Operand> operands{};
  std::size_t position = 0;  ///< In program order, from 1.
  std::size_t end = 0;       ///< The position of its last descendant.
  /// It writes in place to a tensor that nothing else will see, so it is as free as an operator with a new result.
  bool consumes = false;
  bool random = false;     ///< It draws random numbers, or would in another mode (dropout in eval).
  bool draws = false;      ///< It draws random numbers in the module's present mode.
  bool on_caller = false;  ///< It cannot leave the caller's device, whatever the config allows.
  bool side_effects = false;
  /// It makes a view that the caller will see beside its base, so it runs where that base is, whatever the plan says.
  bool follows_base = false;
  std::vector<const jit::Node*> base_makers{};  ///< With `follows_base`: the operators that may have made that base.
};

/// The effects of a program's nodes. Constants, attribute reads at the top and argument lists are not among them.
struct Effects {
  KnownConstants constants;
  std::vector<jit::Node*> order;
  std::unordered_map<const jit::Node*, Effect> of;
  /// Tensors without dimensions that stay on the host: the sizes of a traced model, and its number literals.
  std::unordered_set<const jit::Value*> host_scalars;
  /// Tensors that are on the host in the original too, wherever that runs, such as a packed sequence's batch sizes.
  std::unordered_set<const jit::Value*> host_tensors;
  bool takes_gradients = false;  ///< Some node calls `autograd.grad` or `backward`.
  bool may_overlap = false;      ///< Some tensor may be expanded, or have overlapping elements in another way.
  bool results_share = false;    ///< Two tensors of the result may share a storage.

  [[nodiscard]] bool is_dormant(const jit::Node* node) const { return constants.dormant.contains(node->owningBlock()); }
};

/// A node's operands, each marked as written or viewed; no other code decides what a write is. `access` is left unset.
std::vector<Operand> operands_of(jit::Node* node, const KnownConstants& constants);

/// The inputs that name the device on which a compute node makes its results. A stage replaces them with its own.
std::vector<std::size_t> device_inputs(const jit::Node* node, const Effect& effect);

/// Finds the effect of each node. `find_copy_rules` later tightens `access` where aliases rule out a copy.
Effects find_effects(const Program& program);

}  // namespace cleave
