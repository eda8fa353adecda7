#include "shard/timeline.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <set>

#include "shard/rule.h"

namespace cleave::shard {

Timeline::Timeline(const Analysis& analysis, const MethodAnalysis& method, const TaskGraph& sized) {
  const std::span<const TaskId> tasks(std::ranges::find(sized.top_level, method.entry) + 1,
                                      std::ranges::find(sized.top_level, method.exit));
  add_items(analysis, sized, method.entry, tasks, method.exit);
  for (std::size_t at = 0; at < items.size(); ++at) {
    items[at].first_step = sized.tasks[items[at].task].first_step;
    items[at].last_step =
        at + 1 < items.size() ? sized.tasks[items[at + 1].task].first_step : sized.tasks[method.exit].last_step;
  }
  add_memory(sized);
}

std::vector<Timeline> Timeline::branches(const Analysis& analysis, const TaskGraph& sized) const {
  std::vector<Timeline> inner;
  for (std::size_t id = 0; id < items.size(); ++id) {
    const Item& branch = items[id];
    if (branch.node == nullptr || branch.node->kind() != prim::If) {
      continue;
    }
    for (const std::vector<TaskId>& side : sized.tasks[branch.task].blocks) {
      if (side.empty()) {
        continue;
      }
      Timeline own;
      own.outside = needed[place[id]] - branch.workspace - branch.made;
      own.add_items(analysis, sized, branch.task, side, branch.task);
      const auto is_in = [&](std::size_t step, TaskId first, TaskId end) {
        return step < branch.last_step && sized.steps[step].task >= first && sized.steps[step].task < end;
      };
      std::size_t step = branch.first_step;
      while (step < branch.last_step && !is_in(step, side.front(), sized.tasks[side.back()].end)) {
        ++step;
      }
      own.items.front().first_step = own.items.front().last_step = step;
      for (std::size_t at = 1; at + 1 < own.items.size(); ++at) {
        own.items[at].first_step = step;
        while (is_in(step, own.items[at].task,
                     at + 2 < own.items.size() ? own.items[at + 1].task : sized.tasks[side.back()].end)) {
          ++step;
        }
        own.items[at].last_step = step;
      }
      own.items.back().first_step = step;  // The next step holds the side's results.
      own.items.back().last_step = std::min(step + 1, branch.last_step);
      if (step > own.items.front().first_step) {
        own.add_memory(sized);
        inner.push_back(std::move(own));
      }
    }
  }
  return inner;
}

std::vector<Timeline> timelines_of(const Analysis& analysis, const MethodAnalysis& method, const TaskGraph& sized) {
  std::vector<Timeline> all{Timeline(analysis, method, sized)};
  for (std::size_t at = 0; at < all.size(); ++at) {
    std::ranges::move(all[at].branches(analysis, sized), std::back_inserter(all));
  }
  return all;
}

void Timeline::add_items(const Analysis& analysis, const TaskGraph& sized, TaskId entry, std::span<const TaskId> tasks,
                         TaskId exit) {
  items.push_back({nullptr, entry});
  for (const TaskId task : tasks) {
    jit::Node* const node = analysis.nodes[task];
    if (items.back().node == nullptr || maker_of_results(items.back().node) != node) {
      items.push_back({node, task});
    }
    for (const TaskId earlier : sized.tasks[task].after) {
      if (const std::optional<std::size_t> source = item_of(analysis.nodes[earlier]);
          source && *source + 1 < items.size()) {
        items.back().after.push_back(*source);
      }
    }
    by_node_[node] = items.size() - 1;
  }
  items.push_back({nullptr, exit});
  order.resize(items.size());
  std::iota(order.begin(), order.end(), 0);
  place = order;
}

void Timeline::add_memory(const TaskGraph& sized) {
  std::unordered_map<ValueId, std::size_t> last_step;
  for (std::size_t at = items.front().first_step; at < items.back().last_step; ++at) {
    for (const Use& use : sized.steps[at].uses) {
      last_step[sized.owner_of(use.value)] = at;
    }
  }
  std::unordered_map<ValueId, std::size_t> storage_of;
  for (std::size_t id = 0; id < items.size(); ++id) {
    Item& item = items[id];
    std::set<WeightId> weights;
    std::map<std::size_t, Bytes> freed;  // By step: the storages that live only inside this item.
    Bytes inside = 0;
    for (std::size_t at = item.first_step; at < item.last_step; ++at) {
      const Step& step = sized.steps[at];
      for (const Use& use : step.uses) {
        const ValueId owner = sized.owner_of(use.value);
        const WeightId weight = sized.values[owner].weight;
        const auto storage = storage_of.find(owner);
        if (weight != kNone<WeightId> && use.kind == Use::Kind::kRead && weights.insert(weight).second) {
          item.weights += sized.weights[weight].bytes;
        } else if (storage != storage_of.end() &&
                   (use.kind == Use::Kind::kRead || storages[storage->second].maker > 0)) {
          storages[storage->second].users.push_back(id);
        }
      }
      for (const ValueId value : step.makes) {
        const Bytes bytes = std::max(sized.values[value].storage, sized.values[value].other_storage);
        const std::size_t last = last_step.try_emplace(value, at).first->second;
        if (bytes > 0 && last < item.last_step) {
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
  add_up();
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
  Bytes live = outside;
  for (std::size_t at = 0; at < items.size(); ++at) {
    crossing.push_back(live);
    needed.push_back(live + started[at] + items[order[at]].workspace);
    live += started[at] - ended[at];
  }
}

}  // namespace cleave::shard
