#pragma once

#include "cost/problem.h"

namespace cleave {

/// The tensors that one node makes and another reads.
struct EdgeTraffic {
  double bytes = 0;
  double tensors = 0;

  [[nodiscard]] Seconds time(const LinkCost& link_cost) const { return link_cost.time(bytes, tensors); }
};

inline EdgeTraffic edge_traffic(const Problem& problem, NodeId from, NodeId to) {
  EdgeTraffic result;
  for (const TensorId id : problem.touched[to]) {
    if (problem.tensors[id].maker == from) {
      result = {result.bytes + problem.tensors[id].bytes, result.tensors + problem.tensors[id].count};
    }
  }
  return result;
}

}  // namespace cleave
