#pragma once

#include "cost/problem.h"

namespace cleave {

/// The tensors that one node makes and another reads.
struct EdgeTraffic {
  double bytes = 0;
  double tensors = 0;

  [[nodiscard]] Seconds time(const LinkCost& link_cost) const {
    return (link_cost.latency * tensors) + (link_cost.per_byte * bytes);
  }
};

inline EdgeTraffic edge_traffic(const Problem& problem, NodeId from, NodeId to) {
  EdgeTraffic result;
  for (const TensorId id : problem.touched[to]) {
    if (problem.tensors[id].maker == from) {
      result = {result.bytes + problem.tensors[id].bytes, result.tensors + 1};
    }
  }
  return result;
}

}  // namespace cleave
