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

  void add(NodeId node) {
    const Entry& entry = tables_->entries[node];
    load_.size += entry.size;
    ++counts_[entry.level];
    if (entry.level > top_) {
      set_top(entry.level);
    }
    if (readers_.size() > 0) {
      change_held_tensors(node, 1);
    }
  }

  void remove(NodeId node) {
    const Entry& entry = tables_->entries[node];
    load_.size -= entry.size;
    if (--counts_[entry.level] == 0 && entry.level == top_) {
      lower_top();
    }
    if (readers_.size() > 0) {
      change_held_tensors(node, -1);
    }
  }

  /// Adds the node only if the device may run it, and the set then takes no more than `room`.
  bool try_add(NodeId node, DeviceId device, Bytes room);

  [[nodiscard]] Load load() const { return load_; }
  [[nodiscard]] Bytes bytes() const { return load_.total(); }

 private:
  struct Entry {
    Bytes size = 0;
    std::size_t level = 0;  ///< Of the node's working size.
  };
  /// What all copies share. Working sizes are numbered in rising order, so that the largest can be found after a
  /// removal. Level 0 is that of the empty set.
  struct Tables {
    std::vector<Bytes> sizes{0};
    IdVector<NodeId, Entry> entries;
    Rows<NodeId, TensorId> tensors;  ///< What a node makes, and what it reads, once for each read.
  };
  struct Readers {
    std::int32_t count = 0;
    bool has_maker = false;
  };

  void set_top(std::size_t level) {
    top_ = level;
    load_.working = tables_->sizes[level];
  }
  [[nodiscard]] Bytes held_once(const Problem::Tensor& tensor) const {
    return tensor.held_per_device + (counts_weight_copies_ ? tensor.weight_copy : 0);
  }
  void lower_top();
  void change_held_tensors(NodeId node, int sign);

  const Problem* problem_;
  bool counts_weight_copies_;  ///< A copy may be gone when the working memory peaks, so `least` leaves it out.
  std::shared_ptr<const Tables> tables_;
  std::vector<std::int32_t> counts_;  ///< How many of the set's nodes are at each level.
  std::size_t top_ = 0;               ///< The highest level that has any.
  Load load_;
  IdVector<TensorId, Readers> readers_;  ///< Empty if no tensor takes memory where it is read.
};

/// The estimate for each device. A node whose stage is kNone counts for nothing.
DeviceBytes memory_of(const Problem& problem, const Solution& solution, Load Problem::Node::* which);

}  // namespace cleave
