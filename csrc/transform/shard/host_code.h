#pragma once

#include <string>

#include "frontend/analysis.h"
#include "shard/size.h"

/// Between the operators of a run there is code that needs no device: it asks for sizes, computes others, and checks
/// them. The run does that before its first piece, on the sizes that the whole tensors would have.
namespace cleave::shard {

/// A node, or the way that one call takes through a branch that cannot be copied, such as one for training.
struct Trace {
  struct Line {
    enum class Kind : std::uint8_t {
      kNode,
      kEnter,  ///< The condition of the branch `node` must be `is_taken`.
      kLeave,  ///< The results of that branch are those of the side that was taken.
    };
    Kind kind;
    jit::Node* node;
    bool is_taken = false;
  };
  std::vector<Line> lines;

  /// A 1 or a 0 for each branch.
  [[nodiscard]] std::string decisions() const;
};

/// Follows a node through its branches, as `decide` says of each condition. Nothing if that meets an operator, a loop,
/// a write or a side effect, or if `decide` has no answer.
std::optional<Trace> trace_host_code(const MethodAnalysis& method, jit::Node* node,
                                     const std::function<std::optional<bool>(const jit::Value*)>& decide);

/// A node and all that is in its blocks, with the nodes that return those blocks' results.
std::vector<jit::Node*> nodes_in(jit::Node* node);

/// Whether a node asks for nothing but a tensor's rank or sizes.
bool asks_for_shape(const jit::Node* node);

/// False for arithmetic that succeeds on any numbers.
bool may_raise(const jit::Node* node);

/// Emits the answer to such a node.
jit::Value* emit_answer(jit::Node* query, const Shape& shape);

}  // namespace cleave::shard
