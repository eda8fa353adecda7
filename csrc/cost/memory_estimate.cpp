#include "cost/memory_estimate.h"

#include <algorithm>

namespace cleave {

MemoryEstimate::MemoryEstimate(const Problem& problem, Load Problem::Node::* which, std::size_t most_levels)
    : problem_(&problem), counts_weight_copies_(which == &Problem::Node::load) {
  std::vector<Bytes> sizes;
  for (const Problem::Node& node : problem.nodes) {
    if (sizes.empty() || sizes.back() != (node.*which).working) {
      sizes.push_back((node.*which).working);
    }
  }
  std::ranges::sort(sizes);
  sizes.erase(std::unique(sizes.begin(), sizes.end()), sizes.end());

  const auto tables = std::make_shared<Tables>();
  const std::size_t levels = std::min(sizes.size(), most_levels);
  counts_.resize(levels + 1);
  for (std::size_t level = 1; level <= levels; ++level) {
    tables->sizes.push_back(sizes[(level * sizes.size() / levels) - 1]);
  }
  tables->entries.reserve(problem.nodes.size());
  for (const Problem::Node& node : problem.nodes) {
    const auto level = std::ranges::lower_bound(tables->sizes, (node.*which).working);
    tables->entries.add({(node.*which).size, static_cast<std::size_t>(level - tables->sizes.begin())});
  }

  const auto is_held = [&](const Problem::Tensor& each) { return each.held_per_reader + held_once(each) > 0; };
  if (std::ranges::any_of(problem.tensors, is_held)) {
    readers_ = IdVector<TensorId, Readers>(problem.tensors.size());
    tables->tensors = {problem.nodes.size(), [&](const auto& add) {
                         for (const TensorId id : problem.tensors.ids()) {
                           if (!is_held(problem.tensors[id])) {
                             continue;
                           }
                           if (problem.tensors[id].maker != kNone<NodeId>) {
                             add(problem.tensors[id].maker, id);
                           }
                           for (const NodeId reader : problem.readers[id]) {
                             add(reader, id);
                           }
                         }
                       }};
  }
  tables_ = tables;
}

bool MemoryEstimate::try_add(NodeId node, DeviceId device, Bytes room) {
  if (!problem_->allows(node, device)) {
    return false;
  }
  add(node);
  if (bytes() > room) {
    remove(node);
    return false;
  }
  return true;
}

void MemoryEstimate::lower_top() {
  std::size_t level = top_;
  while (level > 0 && counts_[level] == 0) {
    --level;
  }
  set_top(level);
}

void MemoryEstimate::change_held_tensors(NodeId node, int sign) {
  for (const TensorId id : tables_->tensors[node]) {
    const Problem::Tensor& tensor = problem_->tensors[id];
    Readers& readers = readers_[id];
    const auto held = [&] {
      const bool is_copied = readers.count > 0 && !readers.has_maker;
      return is_copied ? held_once(tensor) + (readers.count * tensor.held_per_reader) : 0;
    };
    load_.size -= held();
    if (tensor.maker == node) {
      readers.has_maker = sign > 0;
    } else {
      readers.count += sign;
    }
    load_.size += held();
  }
}

DeviceBytes memory_of(const Problem& problem, const Solution& solution, Load Problem::Node::* which) {
  IdVector<DeviceId, MemoryEstimate> estimates(problem.devices.size(), MemoryEstimate(problem, which));
  for (const NodeId node : problem.nodes.ids()) {
    if (solution.stage[node] != kNone<StageId>) {
      estimates[solution.device_of(node)].add(node);
    }
  }
  DeviceBytes memory;
  for (const MemoryEstimate& estimate : estimates) {
    memory.add(estimate.bytes());
  }
  return memory;
}

}  // namespace cleave
