#pragma once

#include <memory>
#include <vector>

#include "cost/problem.h"

namespace cleave {

/// The search's estimate of what a set of nodes takes on one device, kept up to date as nodes come and go:
///
///   the sum of their `size`  +  the largest `working` among them  +  what they hold of tensors made elsewhere
///
/// Nodes with (size, working) of (10, 3) and (20, 5) take 35 bytes. cost/memory.h has the exact model, which also knows
/// when each tensor dies, and is too slow to ask after every move.
class MemoryEstimate {
 public:
  /// An empty set; copying it is cheaper than building another. `which` selects the nodes' `load` or `least`. If there
  /// are more than `most_levels` different working sizes, they are rounded up to that many.
  explicit MemoryEstimate(const Problem& problem, Load Problem::Node::* which = &Problem::Node::load,
                          std::size_t most_levels = SIZE_MAX);

  void add(NodeId node) { change(node, 1); }
  void remove(NodeId node) { change(node, -1); }

  /// Adds the node only if the device may run it, and the set then takes no more than `room`.
  bool try_add(NodeId node, DeviceId device, Bytes room);

  [[nodiscard]] Load load() const { return {size_, top_ == 0 ? 0 : tables_->sizes[top_ - 1]}; }
  [[nodiscard]] Bytes bytes() const { return load().total(); }

 private:
  /// What all copies share. Working sizes are numbered in rising order, so that the largest can be found after a
  /// removal.
  struct Tables {
    std::vector<Bytes> sizes;
    IdVector<NodeId, std::uint32_t> level_of;
    Rows<NodeId, TensorId> tensors;  ///< What a node makes, and what it reads, once for each read.
  };
  struct Readers {
    std::int32_t count = 0;
    bool has_maker = false;
  };

  void change(NodeId node, int sign) {
    size_ += sign * (problem_->nodes[node].*which_).size;
    const std::size_t level = tables_->level_of[node];
    counts_[level] += sign;
    top_ = std::max(top_, level + 1);
    while (top_ > 0 && counts_[top_ - 1] == 0) {
      --top_;
    }
    if (readers_.size() > 0) {
      change_held_tensors(node, sign);
    }
  }
  void change_held_tensors(NodeId node, int sign);

  const Problem* problem_;
  Load Problem::Node::* which_;
  std::shared_ptr<const Tables> tables_;
  std::vector<std::int32_t> counts_;  ///< How many of the set's nodes are at each level.
  std::size_t top_ = 0;               ///< One past the highest level that has any.
  Bytes size_ = 0;
  IdVector<TensorId, Readers> readers_;  ///< Empty if no tensor takes memory where it is read.
};

/// The estimate for each device. A node whose stage is kNone counts for nothing.
DeviceBytes memory_of(const Problem& problem, const Solution& solution, Load Problem::Node::* which);

}  // namespace cleave
