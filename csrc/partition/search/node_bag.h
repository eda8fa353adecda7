#pragma once

#include "cost/problem.h"

namespace cleave {

/// A set of nodes with constant-time insertion, removal and access by index, for drawing a random member.
class NodeBag {
 public:
  explicit NodeBag(std::size_t nodes) : has_(nodes, false) {}

  void add(NodeId node) {
    if (!has_[node]) {
      has_[node] = true;
      items_.push_back(node);
    }
  }
  void remove_at(std::size_t at) {
    has_[items_[at]] = false;
    items_[at] = items_.back();
    items_.pop_back();
  }
  void clear() {
    for (const NodeId node : items_) {
      has_[node] = false;
    }
    items_.clear();
  }
  [[nodiscard]] const std::vector<NodeId>& items() const { return items_; }

 private:
  IdVector<NodeId, bool> has_;
  std::vector<NodeId> items_;
};

}  // namespace cleave
