#pragma once

#include <algorithm>
#include <cstddef>
#include <numeric>
#include <vector>

namespace cleave {

/// Union-find over 0 to size - 1. A set's representative is its least member, so results are deterministic.
class DisjointSets {
 public:
  explicit DisjointSets(std::size_t size = 0) : parent_(size) { std::iota(parent_.begin(), parent_.end(), 0); }

  std::size_t find(std::size_t item) {
    while (parent_[item] != item) {
      parent_[item] = parent_[parent_[item]];
      item = parent_[item];
    }
    return item;
  }

  void join(std::size_t a, std::size_t b) {
    a = find(a);
    b = find(b);
    parent_[std::max(a, b)] = std::min(a, b);
  }

 private:
  std::vector<std::size_t> parent_;
};

}  // namespace cleave
