#pragma once

#include "frontend/analysis.h"

namespace cleave::shard {

/// The memory that cuts must bring each operator within.
struct Room {
  Bytes total = 0;        ///< For all that is live, and the operator's own weights.
  Bytes activations = 0;  ///< For all that is live alone.
  DeviceSet devices{};    ///< Operators that can run on none of these need not fit.
  bool streams = false;   ///< Weights come from the host, and so need room only while they are read.

  [[nodiscard]] Bytes beside(Bytes weights) const { return std::min(activations, total - weights); }
  [[nodiscard]] bool is_for(const Task& task) const {
    return task.kind == TaskKind::kCompute && !task.on_caller && (task.allowed & devices).any();
  }
};

/// The nodes of a method, or of one side of a branch, and the memory that they would take on one device. Unlike a
/// MemoryTracker it leaves out the weights, and lets the nodes be reordered.
class Timeline {
 public:
  /// A node, together with the one that unpacks its results.
  struct Item {
    jit::Node* node;  ///< Null for the first item and the last, which stand for the entry and the exit.
    TaskId task;
    std::vector<std::size_t> after{};
    std::size_t first_step = 0;
    std::size_t last_step = 0;
    Bytes made = 0;       ///< The storages that outlive it.
    Bytes workspace = 0;  ///< The most that it holds beyond those.
    Bytes weights = 0;
  };

  /// An argument counts from its first reader on, as it is sent then.
  struct Storage {
    Bytes bytes;
    std::size_t maker;
    std::vector<std::size_t> users{};
  };

  Timeline(const Analysis& analysis, const MethodAnalysis& method, const TaskGraph& sized);

  /// The timelines of the sides of its branches that were sized.
  [[nodiscard]] std::vector<Timeline> branches(const Analysis& analysis, const TaskGraph& sized) const;

  /// Gives the places from `first` on to these items.
  void reorder(std::size_t first, const std::vector<std::size_t>& ids);

  /// The place at which a storage starts to count, and the last at which it does.
  [[nodiscard]] std::pair<std::size_t, std::size_t> lifetime(const Storage& storage) const;
  [[nodiscard]] std::optional<std::size_t> item_of(const jit::Node* node) const;

  std::vector<Item> items;
  std::vector<Storage> storages;
  std::vector<std::size_t> order;  ///< The item at each place.
  std::vector<std::size_t> place;  ///< By item.
  std::vector<Bytes> needed;       ///< By place: what is live while it runs, and what is just before.
  std::vector<Bytes> crossing;
  Bytes outside = 0;  ///< For a branch, the part of those that was made before it.

 private:
  Timeline() = default;
  void add_items(const Analysis& analysis, const TaskGraph& sized, TaskId entry, std::span<const TaskId> tasks,
                 TaskId exit);
  void add_memory(const TaskGraph& sized);
  void add_up();

  std::unordered_map<const jit::Node*, std::size_t> by_node_;
};

/// The timeline of a method, and those of the branches in it at any depth, but not of those in loops.
std::vector<Timeline> timelines_of(const Analysis& analysis, const MethodAnalysis& method, const TaskGraph& sized);

}  // namespace cleave::shard
