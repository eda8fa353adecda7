#include "frontend/sizing/cache.h"

#include <algorithm>

#include "ir/values.h"
#include "support/fail.h"

namespace cleave {
namespace {

/// The coarsest step in which a device allocates. Each request in flight has tensors of its own, rounded up to it.
constexpr Bytes kCoarsestGranule = 512;

}  // namespace

bool CacheRecorder::note_argument(std::size_t input, const c10::IValue& value) {
  const auto cache = std::ranges::find(method_.program.cache, input, &CacheArgument::input);
  if (cache != method_.program.cache.end()) {
    note(cache->name, value, &Slot::taken);
  }
  return cache != method_.program.cache.end();
}

bool CacheRecorder::note_result(std::size_t field, const c10::IValue& value) {
  const auto cache = std::ranges::find(method_.program.cache, field, &CacheArgument::field);
  if (cache != method_.program.cache.end()) {
    note(cache->name, value, &Slot::returned);
    if (!options_.donate) {
      recorder_.hold(value);
    }
  }
  return cache != method_.program.cache.end();
}

void CacheRecorder::note(const std::string& name, const c10::IValue& value, ValueId Slot::* role) {
  if (value.isGenericDict()) {
    for (const auto& entry : value.toGenericDict()) {
      const std::string key = entry.key().isString() ? entry.key().toStringRef() : describe(entry.key());
      note(fmt::format("{}[{}]", name, key), entry.value(), role);
    }
  } else if (value.isList() || value.isTuple()) {
    for (std::size_t at = 0; at < items_of(value).size(); ++at) {
      note(fmt::format("{}[{}]", name, at), items_of(value)[at], role);
    }
  } else if (value.isTensor() && is_plain(value.toTensor())) {
    const auto [place, is_new] = by_name_.try_emplace(name, slots_.size());
    Slot& slot = is_new ? slots_.emplace_back(Slot{name}) : slots_[place->second];
    slot.*role = recorder_.value_of(value.toTensor());
    slot.bytes = std::max(slot.bytes, static_cast<Bytes>(value.toTensor().storage().nbytes()));
  } else if (holds_tensors(value.type())) {
    fail("the cache {} is {}\n  keep a cache in dense tensors, and in tuples, lists and dicts of them", name,
         describe(value));
  }
}

ValueId CacheRecorder::storage_of(ValueId value) const {
  while (graph_.values[value].base != kNone<ValueId> || graph_.values[value].same_as != kNone<ValueId>) {
    value = graph_.values[value].base == kNone<ValueId> ? graph_.values[value].same_as : graph_.values[value].base;
  }
  return value;
}

void CacheRecorder::finish() {
  if (options_.donate) {
    hand_room_over();
  }
  std::unordered_map<ValueId, TaskId> first_readers;
  for (std::size_t at = graph_.tasks[method_.entry].first_step; at < graph_.steps.size(); ++at) {
    for (const Use& use : graph_.steps[at].uses) {
      if (use.kind == Use::Kind::kRead && graph_.tasks[graph_.steps[at].task].kind == TaskKind::kCompute) {
        first_readers.try_emplace(storage_of(use.value), graph_.steps[at].task);
      }
    }
  }
  std::unordered_map<ValueId, WeightId> weights;
  for (const Slot& slot : slots_) {
    TaskId user = slot.returned == kNone<ValueId> ? kNone<TaskId> : graph_.values[slot.returned].maker;
    if (user == kNone<TaskId> || graph_.tasks[user].kind != TaskKind::kCompute) {  // The method only reads it.
      user = first_readers.contains(slot.taken) ? first_readers.at(slot.taken) : kNone<TaskId>;
    }
    weights[slot.taken] = add_weight(slot, user);
  }
  for (const ValueId id : IdRange(first_value_, graph_.values.next_id())) {
    Value& value = graph_.values[id];
    if (const auto weight = weights.find(value.same_as == kNone<ValueId> ? id : value.same_as);
        weight != weights.end()) {
      value = {.bytes = value.bytes, .weight = weight->second, .same_as = value.same_as};
    }
  }
  std::erase_if(graph_.steps[graph_.tasks[method_.entry].first_step].makes,
                [&](ValueId id) { return weights.contains(id); });
}

/// Ends the life of each returned tensor, as an activation, with its own last read or with that of the one it replaces.
void CacheRecorder::hand_room_over() {
  std::unordered_set<ValueId> returned;
  std::unordered_map<ValueId, ValueId> successors;
  for (const Slot& slot : slots_) {
    if (slot.returned != kNone<ValueId> && graph_.values[slot.returned].maker != method_.entry) {
      returned.insert(slot.returned);
      successors.emplace(slot.taken, slot.returned);
    }
  }
  for (std::size_t at = graph_.tasks[method_.entry].first_step; at < graph_.steps.size(); ++at) {
    std::vector<Use>& uses = graph_.steps[at].uses;
    std::erase_if(uses, [&](const Use& use) { return use.kind == Use::Kind::kHold && returned.contains(use.value); });
    for (const Use& use : std::vector(uses)) {
      if (const auto successor = successors.find(storage_of(use.value)); successor != successors.end()) {
        uses.push_back({successor->second, Use::Kind::kHold});
      }
    }
  }
}

WeightId CacheRecorder::add_weight(const Slot& slot, TaskId user) {
  const Bytes rounded = (slot.bytes + kCoarsestGranule - 1) / kCoarsestGranule * kCoarsestGranule;
  const Bytes bytes = slot.bytes + ((options_.in_flight - 1) * rounded);
  for (const WeightId id : graph_.weights.ids()) {
    if (Weight& known = graph_.weights[id]; known.is_cache && known.name == slot.name) {  // From an earlier method.
      known.bytes = std::max(known.bytes, bytes);
      if (known.first_user != kNone<TaskId> && user != kNone<TaskId>) {
        graph_.keep_together.push_back({{known.first_user, user}, "they work on one tensor of the cache"});
      }
      known.first_user = std::min(known.first_user, user);
      return id;
    }
  }
  return graph_.weights.add({.name = slot.name, .bytes = bytes, .first_user = user, .is_cache = true});
}

void share_cache(TaskGraph& graph, std::vector<TaskGraph>& others) {
  for (const TaskGraph& other : others) {
    if (!std::ranges::equal(graph.weights, other.weights, {}, &Weight::name, &Weight::name)) {
      fail("the examples of one method have caches of different forms\n  give each a cache with the same tensors");
    }
    for (const WeightId id : graph.weights.ids()) {
      graph.weights[id].bytes = std::max(graph.weights[id].bytes, other.weights[id].bytes);
    }
  }
  for (TaskGraph& other : others) {
    other.weights = graph.weights;
  }
}

}  // namespace cleave
