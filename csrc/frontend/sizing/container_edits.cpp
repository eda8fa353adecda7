#include "frontend/sizing/container_edits.h"

#include <algorithm>

#include "ir/values.h"

namespace cleave {
namespace {

namespace aten = c10::aten;

bool takes_a_list_first(const torch::jit::Node* node) {
  return !node->inputs().empty() && node->input(0)->type()->kind() == c10::TypeKind::ListType;
}

/// The place that a Python index names in a list, or the nearest end if it is out of range.
std::size_t place_in(std::size_t size, std::int64_t index) {
  const auto end = static_cast<std::int64_t>(size);
  return static_cast<std::size_t>(std::clamp<std::int64_t>(index < 0 ? index + end : index, 0, end));
}

bool takes_one_out(const torch::jit::Node* node) {
  return node->kind() == aten::pop || node->kind() == aten::Delete;
}

}  // namespace

bool only_grows(const torch::jit::Node* node) {
  static const c10::Symbol kExtend = c10::Symbol::aten("extend");
  const c10::Symbol kind = node->kind();
  return takes_a_list_first(node) &&
         (kind == aten::append || kind == kExtend || kind == aten::add_ || kind == aten::insert);
}

bool joins_lists(const torch::jit::Node* node) {
  const c10::Symbol kind = node->kind();
  return takes_a_list_first(node) && (kind == aten::add || kind == aten::list || kind == aten::copy);
}

std::vector<c10::IValue> elements_of(const c10::IValue& container) {
  if (container.isList() || container.isTuple()) {
    return items_of(container).vec();
  }
  if (container.isObject()) {
    return container.toObjectRef().slots();
  }
  std::vector<c10::IValue> values;
  if (container.isGenericDict()) {
    for (const auto& entry : container.toGenericDict()) {
      values.push_back(entry.value());
    }
  }
  return values;
}

ContainerEdit::ContainerEdit(const torch::jit::Node* node, const torch::jit::Stack& arguments, std::size_t target,
                             bool will_be_undone)
    : container_(arguments[target]) {
  if (container_.isList()) {
    note_list_edit(node, arguments, /*is_receiver=*/target == 0);
    return;
  }
  if (!container_.isGenericDict()) {
    displaced_ = elements_of(container_);
    return;
  }
  const c10::impl::GenericDict dict = container_.toGenericDict();
  const bool sets_one = node->kind() == aten::_set_item || node->kind() == aten::setdefault;
  // A key that is taken out and put back would go to the end, so undoing that needs the order of all the keys.
  if (target == 0 && (sets_one || (takes_one_out(node) && !will_be_undone))) {
    key_ = arguments[1];
    if (const auto found = dict.find(arguments[1]); found != dict.end()) {
      displaced_.push_back(found->value());
    }
    return;
  }
  for (const auto& entry : dict) {
    keys_.push_back(entry.key());
    displaced_.push_back(entry.value());
  }
}

void ContainerEdit::note_list_edit(const torch::jit::Node* node, const torch::jit::Stack& arguments, bool is_receiver) {
  const c10::ArrayRef<c10::IValue> items = container_.toListRef();
  if (is_receiver && only_grows(node)) {
    kept_at_start_ = node->kind() == aten::insert ? place_in(items.size(), arguments[1].toInt()) : items.size();
    kept_at_end_ = items.size() - kept_at_start_;
  } else if (is_receiver && (node->kind() == aten::_set_item || takes_one_out(node)) && arguments[1].isInt()) {
    kept_at_start_ = place_in(items.size(), arguments[1].toInt());
    kept_at_end_ = items.size() - std::min(kept_at_start_ + 1, items.size());
  }
  displaced_ = items.slice(kept_at_start_, items.size() - kept_at_start_ - kept_at_end_).vec();
}

std::vector<c10::IValue> ContainerEdit::undo() {
  if (container_.isList()) {
    return undo_list_edit();
  }
  if (container_.isGenericDict()) {
    return undo_dict_edit();
  }
  std::vector<c10::IValue> removed = elements_of(container_);
  for (std::size_t slot = 0; container_.isObject() && slot < displaced_.size(); ++slot) {
    container_.toObjectRef().setSlot(slot, displaced_[slot]);
  }
  return removed;
}

std::vector<c10::IValue> ContainerEdit::undo_list_edit() {
  const c10::impl::GenericList list = container_.toList();
  const std::size_t written = list.size() - kept_at_start_ - kept_at_end_;
  std::vector<c10::IValue> removed = container_.toListRef().slice(kept_at_start_, written).vec();
  const auto at = [&](std::size_t offset) {
    return list.begin() + static_cast<std::ptrdiff_t>(kept_at_start_ + offset);
  };
  const std::size_t overwritten = std::min(written, displaced_.size());
  for (std::size_t i = 0; i < overwritten; ++i) {
    list.set(kept_at_start_ + i, displaced_[i]);
  }
  list.erase(at(overwritten), at(written));
  for (std::size_t i = overwritten; i < displaced_.size(); ++i) {
    list.insert(at(i), displaced_[i]);
  }
  return removed;
}

std::vector<c10::IValue> ContainerEdit::undo_dict_edit() {
  const c10::impl::GenericDict dict = container_.toGenericDict();
  std::vector<c10::IValue> removed;
  if (!key_) {
    removed = elements_of(container_);
    dict.clear();
    for (std::size_t i = 0; i < keys_.size(); ++i) {
      dict.insert(keys_[i], displaced_[i]);
    }
    return removed;
  }
  if (const auto found = dict.find(*key_); found != dict.end()) {
    removed.push_back(found->value());
  }
  if (displaced_.empty()) {
    static_cast<void>(dict.erase(*key_));
  } else {
    dict.insert_or_assign(*key_, displaced_.front());
  }
  return removed;
}

}  // namespace cleave
