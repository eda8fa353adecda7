#pragma once

#include "cost/problem.h"

namespace cleave {

/// A problem reduced to one choice for each node: to be kept on some chosen devices, which count as one with all their
/// room, or to run elsewhere, with no limit. Transfers within either side are free.
struct TwoSides {
  /// A node, or a group of them, with its least time on each side.
  struct Item {
    Seconds kept = 0;
    Seconds elsewhere = 0;
    Load load{};
  };

  /// A tensor, with what it costs if it leaves the kept side, and if it enters.
  struct Crossing {
    std::size_t maker;
    std::vector<std::size_t> readers;
    Seconds leaves;
    Seconds enters;
  };

  /// If `reader` is kept and `maker` is not, the working memory is at least `working`, with the copy of a weight.
  struct WeightCopy {
    std::size_t maker;
    std::size_t reader;
    Bytes working;
  };

  /// If stages can overlap, the times are weighted to give the mean busy time of the other devices.
  TwoSides(const Problem& problem, const DeviceSet& chosen, Load Problem::Node::* which, const DeviceBytes& rooms);

  std::vector<Item> items;  ///< The first stands for the caller.
  IdVector<NodeId, std::size_t> item_of;
  std::vector<Crossing> crossings;
  std::vector<WeightCopy> copies;
  Bytes room = 0;
  Bytes largest_room = 0;        ///< Of any one of the chosen devices.
  Bytes most_size = kUnlimited;  ///< A further limit on the sizes that are kept.
};

struct TwoSidedCut {
  Seconds bound = 0;              ///< No choice that fits costs less.
  IdVector<NodeId, bool> kept{};  ///< The best choice found that fits. Empty if there is none.
};

/// Chooses the sides by minimum cuts, with a price on each byte of room (Lagrangian relaxation). Branch and bound
/// decides what the price leaves open, for about `steps` steps, or until the bound reaches `known`.
TwoSidedCut cut_in_two(const TwoSides& sides, Seconds known, std::size_t steps);

/// The devices that some node may use.
DeviceSet usable_devices(const Problem& problem);

/// The devices with a memory limit, if nodes may also overflow to a device without one. Otherwise none.
DeviceSet devices_that_overflow(const Problem& problem);

}  // namespace cleave
