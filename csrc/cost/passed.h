#pragma once

#include "cost/problem.h"

namespace cleave {

/// The tensors that one node makes and another reads.
struct Passed {
  double bytes = 0;
  double tensors = 0;

  [[nodiscard]] Seconds time(const Wire& wire) const { return (wire.latency * tensors) + (wire.per_byte * bytes); }
};

inline Passed passed(const Problem& problem, NodeId from, NodeId to) {
  Passed result;
  for (const TensorId id : problem.touched[to]) {
    if (problem.tensors[id].maker == from) {
      result = {result.bytes + problem.tensors[id].bytes, result.tensors + 1};
    }
  }
  return result;
}

}  // namespace cleave
