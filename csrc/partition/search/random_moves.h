#pragma once

#include <random>

#include "partition/search/labelling.h"
#include "partition/search/node_bag.h"

namespace cleave {

/// Picks random moves for a labelling. A stretch is a range of positions in its order.
class RandomMoves {
 public:
  RandomMoves(const Problem& problem, Labelling& labelling, const RelabelOptions& options);

  /// A number above 0, and at most 1.
  double chance() { return (static_cast<double>(random_()) + 1) / (static_cast<double>(std::mt19937::max()) + 1); }
  /// Makes one move, and often a second the other way. Returns whether anything moved.
  bool make();
  /// Notes the borders that a trial has made, before it is kept.
  void note_borders();

 private:
  struct Move {
    std::span<const NodeId> nodes{};
    DeviceId to{};
    bool shifts = false;
  };

  std::size_t below(std::size_t count) { return static_cast<std::size_t>((std::uint64_t{random_()} * count) >> 32); }
  std::size_t any_length() { return 1 + below(std::size_t{1} << below(7)); }
  DeviceId any_device() { return devices_[below(devices_.size())]; }
  [[nodiscard]] std::span<const NodeId> stretch(std::size_t first, std::size_t past) const {
    return std::span(order_).subspan(first, std::max(first, past) - first);
  }

  std::size_t cheap_cut(std::size_t first);
  Move pick();
  Move shift_border();
  bool exchange_devices();
  bool evict_hungriest();

  const Problem& problem_;
  Labelling& labelling_;
  const std::vector<NodeId>& order_;
  const MoveUnits& units_;
  std::vector<double> across_;
  std::vector<DeviceId> devices_;
  std::vector<std::size_t> layers_;  ///< The positions of the nodes that hold weights.
  NodeBag borders_;                  ///< Every node that starts a stage, and some that did.
  std::mt19937 random_;
};

}  // namespace cleave
