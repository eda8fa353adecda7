#pragma once

#include "cost/problem.h"

namespace cleave {

/// A proof that no placement fits, from the memory that nodes take for certain. An item is a node, or a group of them.
struct Obstacle {
  enum class Kind : std::uint8_t {
    kItem,     ///< One item is too large for each device that it may use.
    kTotal,    ///< All the items' sizes, and the working memory of one, are more than all the devices have.
    kPacking,  ///< However some of the largest items are shared out, a device is over its capacity.
  };
  struct Item {
    NodeId node{};  ///< Its largest.
    std::size_t nodes = 0;
    Load load{};
    DeviceSet allowed = DeviceSet().set();
  };

  Kind kind;
  std::vector<Item> items;  ///< For kTotal, the one with the most working memory.
  Bytes size = 0;           ///< For kTotal, the sum of the sizes.
};

/// Looks for an obstacle, within a fixed budget of steps.
std::optional<Obstacle> find_obstacle(const Problem& problem);

}  // namespace cleave
