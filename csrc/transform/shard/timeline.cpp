#include "shard/timeline.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <set>

#include "shard/rule.h"

namespace cleave::shard {

Timeline::Timeline(const Analysis& analysis, const MethodAnalysis& method, const TaskGraph& sized) {
  const std::span<const TaskId> tasks(std::ranges::find(sized.top_level, method.entry),
                                      std::ranges::find(sized.top_level, method.exit) + 1);
  std::vector<std::size_t> item_of_task(sized.tasks.size(), SIZE_MAX);
  for (const TaskId task : tasks) {
    jit::Node* const node = analysis.nodes[task];
    if (node == nullptr || items.back().node == nullptr || maker_of_results(items.back().node) != node) {
      items.push_back({node, task});
    }
    by_node_[node] = item_of_task[index(task)] = items.size() - 1;
    for (const TaskId earlier : sized.tasks[task].after) {
      if (item_of_task[index(earlier)] < items.size() - 1) {
        items.back().after.push_back(item_of_task[index(earlier)]);
      }
    }
  }
  add_memory(sized, item_of_task, tasks);
  order.resize(items.size());
  std::iota(order.begin(), order.end(), 0);
  place = order;
  add_up();
}

void Timeline::add_memory(const TaskGraph& sized, const std::vector<std::size_t>& item_of_task,
                          std::span<const TaskId> tasks) {
  std::unordered_map<ValueId, std::size_t> last_step;
  for (std::size_t at = sized.tasks[tasks.front()].first_step; at < sized.tasks[tasks.back()].last_step; ++at) {
    for (const Use& use : sized.steps[at].uses) {
      last_step[sized.owner_of(use.value)] = at;
    }
  }
  std::unordered_map<ValueId, std::size_t> storage_of;
  for (const TaskId task : tasks) {
    const std::size_t id = item_of_task[index(task)];
    Item& item = items[id];
    std::set<WeightId> weights;
    std::map<std::size_t, Bytes> freed;  // By step: the storages that live only inside this item.
    Bytes inside = 0;
    for (std::size_t at = sized.tasks[task].first_step; at < sized.tasks[task].last_step; ++at) {
      const Step& step = sized.steps[at];
      for (const Use& use : step.uses) {
        const ValueId owner = sized.owner_of(use.value);
        const WeightId weight = sized.values[owner].weight;
        const auto storage = storage_of.find(owner);
        if (weight != kNone<WeightId> && use.kind == Use::Kind::kRead && weights.insert(weight).second) {
          item.weights += sized.weights[weight].bytes;
        } else if (storage != storage_of.end() && (use.kind == Use::Kind::kRead || storages[storage->second].maker > 0)) {
          storages[storage->second].users.push_back(id);
        }
      }
      for (const ValueId value : step.makes) {
        const Bytes bytes = std::max(sized.values[value].storage, sized.values[value].other_storage);
        const std::size_t last = last_step.try_emplace(value, at).first->second;
        if (bytes > 0 && last < sized.tasks[task].last_step) {
          inside += bytes;
          freed[last] += bytes;
        } else if (bytes > 0) {
          storage_of[value] = storages.size();
          storages.push_back({bytes, id});
          item.made += bytes;
        }
      }
      item.workspace = std::max(item.workspace, inside + step.workspace);
      inside -= freed[at];
    }
  }
}

std::pair<std::size_t, std::size_t> Timeline::lifetime(const Storage& storage) const {
  std::size_t first = storage.maker == 0 ? items.size() - 1 : place[storage.maker];
  std::size_t last = place[storage.maker];
  for (const std::size_t user : storage.users) {
    first = std::min(first, place[user]);
    last = std::max(last, place[user]);
  }
  return {first, std::max(first, last)};
}

std::optional<std::size_t> Timeline::item_of(const jit::Node* node) const {
  const auto found = by_node_.find(node);
  return found == by_node_.end() ? std::nullopt : std::optional(found->second);
}

void Timeline::reorder(std::size_t first, const std::vector<std::size_t>& ids) {
  for (const std::size_t id : ids) {
    order[first] = id;
    place[id] = first++;
  }
  add_up();
}

void Timeline::add_up() {
  std::vector<Bytes> started(items.size());
  std::vector<Bytes> ended(items.size());
  for (const Storage& storage : storages) {
    const auto [first, last] = lifetime(storage);
    started[first] += storage.bytes;
    ended[last] += storage.bytes;
  }
  needed.clear();
  crossing.clear();
  Bytes live = 0;
  for (std::size_t at = 0; at < items.size(); ++at) {
    crossing.push_back(live);
    needed.push_back(live + started[at] + items[order[at]].workspace);
    live += started[at] - ended[at];
  }
}

}  // namespace cleave::shard
