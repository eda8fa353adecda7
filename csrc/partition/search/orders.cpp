#include <algorithm>
#include <array>
#include <deque>
#include <random>

#include "partition/search/search.h"

namespace cleave {

std::vector<NodeId> topological_order(const Problem& problem, std::size_t number) {
  std::vector<NodeId> order;
  order.reserve(problem.nodes.size());
  if (number == 0) {
    for (const NodeId node : problem.nodes.ids()) {
      order.push_back(node);
    }
    return order;
  }
  const bool backwards = number % 2 == 1;
  const Rows<NodeId, NodeId>& from = backwards ? problem.after : problem.before;
  const Rows<NodeId, NodeId>& to = backwards ? problem.before : problem.after;
  // The percentage of steps that take the oldest ready node (breadth first) instead of the newest (depth first).
  const unsigned levelling = std::array{0U, 100U, 0U, 10U, 0U, 40U}[(number - 1) / 2 % 6];
  std::mt19937 random(static_cast<unsigned>(number));

  IdVector<NodeId, std::uint32_t> waiting(problem.nodes.size());
  std::deque<NodeId> ready;
  const auto release = [&](NodeId node, std::size_t newcomers) {
    ready.push_back(node);
    std::swap(ready.back(), ready[ready.size() - 1 - (random() % (newcomers + 1))]);
  };
  for (const NodeId node : problem.nodes.ids()) {
    waiting[node] = static_cast<std::uint32_t>(from[node].size());
    if (waiting[node] == 0) {
      ready.insert(backwards ? ready.end() : ready.begin(), node);
    }
  }
  while (!ready.empty()) {
    const bool oldest = random() % 100 < levelling;
    order.push_back(oldest ? ready.front() : ready.back());
    if (oldest) {
      ready.pop_front();
    } else {
      ready.pop_back();
    }
    std::size_t newcomers = 0;
    for (const NodeId next : to[order.back()]) {
      if (--waiting[next] == 0) {
        release(next, newcomers++);
      }
    }
  }
  if (backwards) {
    std::ranges::reverse(order);
  }
  return order;
}

std::vector<double> bytes_across(const Problem& problem, const std::vector<NodeId>& order) {
  IdVector<NodeId, std::uint32_t> position(order.size());
  for (std::uint32_t at = 0; at < order.size(); ++at) {
    position[order[at]] = at;
  }
  std::vector<double> across(order.size() + 1);
  for (const TensorId id : problem.tensors.ids()) {
    if (const Problem::Tensor& tensor = problem.tensors[id]; tensor.maker != kNone<NodeId>) {
      std::uint32_t last = position[tensor.maker];
      for (const NodeId reader : problem.readers[id]) {
        last = std::max(last, position[reader]);
      }
      across[position[tensor.maker] + 1] += tensor.bytes;
      across[last + 1] -= tensor.bytes;
    }
  }
  std::partial_sum(across.begin(), across.end(), across.begin());
  return across;
}

}  // namespace cleave
