#pragma once

#include <span>

#include "cost/problem.h"

namespace cleave {

/// Every set of nodes that one device could run, as a path through a layered graph (a decision diagram). Each node has
/// a layer, whose arcs either take the node or skip it. A state between two layers says which of the tensors that later
/// nodes read are on the device already. An arc that takes a node costs its time, and the transfers of what it lacks.
///
/// For a chain a -> b, with times of 1 and a transfer of 5:
///
///   start --take a: 1--> {a's tensor} --take b: 1--> end
///   start --skip a-----> {}           --take b: 6--> end       Either state may also skip b.
///
/// Where a layer would have too many states, the cheapest tensor becomes free from there on. What a loop carries to its
/// next trip is free too. So no path costs more than its set keeps the device busy.
class SubsetDiagram {
 public:
  SubsetDiagram(const Problem& problem, DeviceId device, std::size_t most_states);

  /// Entry u of the result is the least cost of a set whose prizes sum to u or more, for u up to `most`.
  std::span<const float> collect(const IdVector<NodeId, int>& prizes, int most);
  /// After `collect`: the nodes of the cheapest set for `amount`.
  [[nodiscard]] std::vector<NodeId> cheapest_set(const IdVector<NodeId, int>& prizes, int amount) const;

  [[nodiscard]] std::size_t arcs() const { return arcs_.total(); }

  struct Arc {
    std::uint32_t from;
    std::uint32_t to;
    float cost;
    bool takes;
  };

 private:
  [[nodiscard]] float cost_at(std::uint32_t state, int amount) const {
    return table_[(state * width_) + static_cast<std::size_t>(std::max(amount, 0))];
  }

  Rows<NodeId, Arc> arcs_;  ///< States are numbered from 0, the start, to `states_` - 1, the end.
  std::uint32_t states_ = 1;
  std::size_t width_ = 0;
  std::vector<float> table_;  ///< By state and amount: the least cost to get there with so many prizes.
};

}  // namespace cleave
