#pragma once

#include <torch/csrc/jit/ir/ir.h>

#include <optional>
#include <vector>

/// What a node does to a container: a list, a dict or an object. For the common operators this is known in constant
/// time, so that a loop which edits a long container is sized in time linear in its trips.
namespace cleave {

/// Whether a node only adds elements to the list that is its first input.
bool only_grows(const torch::jit::Node* node);

/// Whether a node's result is a new list with all the elements of the lists that it is given, as for `a + b`.
bool joins_lists(const torch::jit::Node* node);

/// What a list, a tuple, a dict or an object holds directly. For a dict, that is its values.
std::vector<c10::IValue> elements_of(const c10::IValue& container);

/// One node's write to a container, noted before the node runs.
class ContainerEdit {
 public:
  /// `arguments` are the node's inputs, and `target` is the index of the container among them.
  ContainerEdit(const torch::jit::Node* node, const torch::jit::Stack& arguments, std::size_t target,
                bool will_be_undone);

  [[nodiscard]] const c10::IValue& container() const { return container_; }

  /// The elements that the node may take out or overwrite.
  [[nodiscard]] const std::vector<c10::IValue>& displaced() const { return displaced_; }

  /// Puts the container back as it was, once all later edits are undone. Returns the elements that this takes out.
  std::vector<c10::IValue> undo();

 private:
  void note_list_edit(const torch::jit::Node* node, const torch::jit::Stack& arguments, bool is_receiver);
  std::vector<c10::IValue> undo_list_edit();
  std::vector<c10::IValue> undo_dict_edit();

  c10::IValue container_;
  std::vector<c10::IValue> displaced_;
  /// For a list: how many elements at its start and at its end the node leaves alone.
  std::size_t kept_at_start_ = 0;
  std::size_t kept_at_end_ = 0;
  /// For a dict: the one key that the node changes, or else all the keys, in their order.
  std::optional<c10::IValue> key_;
  std::vector<c10::IValue> keys_;
};

}  // namespace cleave
