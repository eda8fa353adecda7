#pragma once

#include <algorithm>
#include <vector>

namespace cleave {

struct Item {
  double gain = 0;
  double weight = 0;
};

/// The highest total gain of items that weigh at most `limit` together, if a fraction of an item may be taken.
inline double fractional_knapsack(std::vector<Item> items, double limit) {
  std::erase_if(items, [](const Item& item) { return item.gain <= 0; });
  std::ranges::sort(items, {}, [](const Item& item) { return item.weight / item.gain; });
  double gain = 0;
  for (const Item& item : items) {
    if (item.weight > limit) {
      return gain + (limit > 0 ? item.gain * limit / item.weight : 0);
    }
    gain += item.gain;
    limit -= item.weight;
  }
  return gain;
}

}  // namespace cleave
