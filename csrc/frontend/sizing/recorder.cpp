#include "frontend/sizing/recorder.h"

#include "ir/values.h"

namespace cleave {

Step& Recorder::begin(TaskId task) {
  given_.clear();
  graph_.steps.push_back({.task = task, .untaken = untaken_});
  return step();
}

ValueId Recorder::value_of(const at::Tensor& tensor) {
  if (const auto found = known_.find(tensor.unsafeGetTensorImpl()); found != known_.end()) {
    return found->second.value;
  }
  const ValueId value = graph_.values.add({.bytes = dense_bytes(tensor)});
  identify(tensor, value);
  return value;
}

void Recorder::identify(const at::Tensor& tensor, ValueId value) {
  if (known_.size() >= sweep_at_) {
    std::erase_if(known_, [](const auto& entry) { return entry.second.alive.expired(); });
    sweep_at_ = (2 * known_.size()) + 64;
  }
  known_.insert_or_assign(tensor.unsafeGetTensorImpl(), Known{decltype(Known::alive)(tensor.getIntrusivePtr()), value});
}

void Recorder::identify_weight(const at::Tensor& tensor, WeightId weight) {
  identify(tensor, graph_.values.add({.bytes = dense_bytes(tensor), .weight = weight}));
}

ValueId Recorder::rename(const at::Tensor& tensor, bool is_attribute) {
  const ValueId root = value_of(tensor);
  const Value known = graph_.values[root];
  return graph_.values.add({.maker = known.maker,
                            .bytes = dense_bytes(tensor),
                            .weight = known.weight,
                            .same_as = root,
                            .lazy = tensor.is_conj() || tensor.is_neg(),
                            .strided = is_plain(tensor) && !tensor.is_non_overlapping_and_dense(),
                            .is_attribute = is_attribute && known.weight != kNone<WeightId>});
}

void Recorder::use_at(std::size_t step, ValueId value, Use::Kind kind) {
  std::vector<Use>& uses = graph_.steps[step].uses;
  const bool repeated = !uses.empty() && uses.back().value == value && uses.back().kind == kind;
  if (!repeated && (kind != Use::Kind::kHold || graph_.values[value].maker != kNone<TaskId>)) {
    uses.push_back({value, kind});
  }
}

void Recorder::hold_at(std::size_t step, const c10::IValue& value) {
  for_each_tensor(value, [&](const at::Tensor& tensor) { use_at(step, value_of(tensor), Use::Kind::kHold); });
}

void Recorder::give(const at::Tensor& given, ValueId value) {
  if (is_plain(given)) {
    given_.try_emplace(given.storage().unsafeGetStorageImpl(), Given{value, given.storage().nbytes()});
  }
}

Bytes Recorder::make(const c10::IValue& result) {
  Bytes fresh = 0;
  for_each_tensor(result, [&](const at::Tensor& tensor) {
    Value value{.maker = step().task, .bytes = dense_bytes(tensor)};
    const c10::StorageImpl* storage = is_plain(tensor) ? tensor.storage().unsafeGetStorageImpl() : nullptr;
    const auto source = given_.find(storage);
    const bool is_view = source != given_.end() && storage->nbytes() <= source->second.bytes;
    if (is_view && known_.contains(tensor.unsafeGetTensorImpl())) {
      return;  // The operator returned its input itself, which stays the same value.
    }
    if (is_view) {
      value.base = source->second.value;
    } else {
      value.storage = storage == nullptr ? value.bytes : static_cast<Bytes>(storage->nbytes());
      fresh += value.storage;
    }
    const ValueId id = graph_.values.add(value);
    step().makes.push_back(id);
    identify(tensor, id);
    if (!is_view && storage != nullptr) {
      given_.insert_or_assign(storage, Given{id, storage->nbytes()});
    }
  });
  return fresh;
}

void Recorder::make_hidden(Bytes bytes) {
  step().makes.push_back(graph_.values.add({.maker = step().task, .bytes = bytes, .storage = bytes}));
}

bool Recorder::is_weight(const at::Tensor& tensor) const {
  const auto given = given_.find(tensor.storage().unsafeGetStorageImpl());
  if (given == given_.end()) {
    return false;
  }
  const Value* value = &graph_.values[given->second.value];
  while (value->base != kNone<ValueId> || value->same_as != kNone<ValueId>) {
    value = &graph_.values[value->base == kNone<ValueId> ? value->same_as : value->base];
  }
  return value->weight != kNone<WeightId>;
}

void Recorder::run_beside(const at::Tensor& tensor) {
  // A view of a copy is on the device of the operator that made it.
  const Value* value = nullptr;
  for (ValueId id = value_of(tensor); id != kNone<ValueId> && graph_.values[id].same_as == kNone<ValueId>;
       id = value->base) {
    value = &graph_.values[id];
  }
  if (value != nullptr && value->maker != kNone<TaskId>) {
    step().task = value->maker;
  }
}

void Recorder::start_over(std::size_t first_step, ValueId first_value, const c10::IValue& state) {
  graph_.steps.resize(first_step);
  for (const ValueId id : IdRange(first_value, graph_.values.next_id())) {
    if (const Value& value = graph_.values[id]; value.maker != kNone<TaskId> && value.storage > 0) {
      earlier_makers_[id] = value.maker;
    }
    graph_.values[id].maker = kNone<TaskId>;
    graph_.values[id].retained = false;
  }
  left_over_.clear();
  for_each_tensor(state, [&](const at::Tensor& tensor) {
    ValueId id = value_of(tensor);
    while (graph_.values[id].base != kNone<ValueId> || graph_.values[id].same_as != kNone<ValueId>) {
      id = graph_.values[id].base == kNone<ValueId> ? graph_.values[id].same_as : graph_.values[id].base;
    }
    if (earlier_makers_.contains(id)) {
      left_over_.insert(id);
    }
  });
}

void Recorder::retain(const c10::IValue& state) {
  hold(state);
  for_each_tensor(state, [&](const at::Tensor& tensor) { graph_.values[value_of(tensor)].retained = true; });
  for (const ValueId id : left_over_) {
    begin(earlier_makers_.at(id));
    make_hidden(graph_.values[id].storage);
    graph_.values[step().makes.back()].retained = true;
  }
}

}  // namespace cleave
