#pragma once

#include <map>
#include <unordered_map>

#include "cost/problem.h"

namespace cleave {

/// The memory of a set of nodes on one device, kept up as nodes are added and removed in any order.
class MemoryEstimate {
 public:
  explicit MemoryEstimate(const Problem& problem) : problem_(&problem) {}

  void add(NodeId node) { change(node, 1); }
  void remove(NodeId node) { change(node, -1); }
  [[nodiscard]] Bytes bytes() const { return size_ + (working_.empty() ? 0 : working_.rbegin()->first); }

  /// Adds the node only if the device may run it, and the set then takes no more than `room`.
  bool try_add(NodeId node, DeviceId device, Bytes room);

 private:
  struct Use {
    std::int64_t readers = 0;
    bool made_here = false;
  };

  void change(NodeId node, int sign);

  const Problem* problem_;
  Bytes size_ = 0;
  std::map<Bytes, int> working_;
  std::unordered_map<TensorId, Use> uses_;  ///< Of the tensors that take memory where they are read.
};

}  // namespace cleave
