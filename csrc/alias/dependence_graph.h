#pragma once

#include <functional>
#include <map>
#include <span>

#include "alias/locations.h"
#include "support/rows.h"

namespace cleave {

enum class ItemId : std::uint32_t {};
using ItemSet = IdVector<ItemId, bool>;

/// What has to run for each node and value of a program to be what it is.
///
/// A node needs its inputs, the regions around it, the writes that may reach its inputs, and the draws before it if
/// it draws. For the module's state, the writes are those of the whole program, as the next call sees them. A result
/// of a region needs only the results of its blocks, so a region can be kept in part.
struct DependenceGraph {
  /// A node, a value, an attribute, or a step between them.
  struct Item {
    const jit::Node* node = nullptr;
    const jit::Value* value = nullptr;
  };

  /// An attribute, by its module and its name.
  struct Slot {
    ItemId id;
    Attribute attribute;
  };

  struct Draw {
    const jit::Node* node;
    ItemId history;  ///< It and all the draws before it.
  };

  IdVector<ItemId, Item> items;
  std::unordered_map<const void*, ItemId> id_of;  ///< For nodes and values.
  Rows<ItemId, ItemId> needs;
  Rows<ItemId, ItemId> needed_by;
  std::map<std::pair<const void*, std::string>, Slot> slots;
  std::vector<Draw> draws;
  IdVector<LocationId, std::vector<const jit::Node*>> writers;  ///< In program order.
};

/// `counts` says whether the original makes a draw, which the executor may have found unused.
/// Every module that the program touches must be among its attributes.
DependenceGraph find_dependences(const Program& program, const Effects& effects, const Locations& locations,
                                 const std::function<bool(const jit::Node*)>& counts);

/// Adds to `set` all that `edges` lead to from `starts`, without passing through what is in it already.
void add_reachable(const Rows<ItemId, ItemId>& edges, std::span<const ItemId> starts, ItemSet& set);

/// The last position at which a write may still show in what `reader` reads from `value`.
std::size_t horizon(const Effects& effects, const Locations& locations, const jit::Node* reader,
                    const jit::Value* value);

}  // namespace cleave
