#pragma once

#include <map>
#include <unordered_map>
#include <vector>

#include "alias/alias_analysis.h"

namespace cleave {

/// Which alias sets a piece of code modifies or references (hence "ModRef"), and its other effects. Alias sets that
/// nothing writes to are left out, as they impose no order.
struct ModRef {
  std::map<AliasSetId, bool> sets{};  ///< Whether it writes to each, or only reads it.
  bool is_barrier = false;            ///< Nothing may move across it, in either direction.
  bool is_random = false;             ///< Draws keep their order, as each shifts the numbers of the next.

  /// Adds one node, without its blocks. It is a barrier if it raises, prints, uses the module, or writes to what the
  /// caller or the module can see: the same things must have happened whenever an exception leaves the method.
  void add(const Effect& effect, const AliasAnalysis& aliases);
};

/// Finds what each item of a sequence must run after, beyond the items whose results it takes: a read follows the last
/// write, and a write follows the last write and the reads since. The items are the tasks of a block, or the segments
/// of a pipeline. There are as many edges as accesses, give or take a factor of two.
class OrderingBuilder {
 public:
  /// Adds the next item. Returns the earlier items that it must run after, `producers` included, in ascending order.
  std::vector<std::size_t> add(std::size_t item, const ModRef& mod_ref, std::vector<std::size_t> producers);

 private:
  static constexpr std::size_t kNoItem = SIZE_MAX;

  struct History {
    std::size_t writer = kNoItem;
    std::vector<std::size_t> readers;
  };

  std::size_t last_barrier_ = kNoItem;
  std::size_t last_random_ = kNoItem;
  std::vector<std::size_t> since_barrier_;
  std::unordered_map<AliasSetId, History> histories_;
};

}  // namespace cleave
