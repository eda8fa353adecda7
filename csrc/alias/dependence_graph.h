#pragma once

#include <functional>
#include <map>
#include <span>

#include "alias/locations.h"
#include "support/rows.h"

namespace cleave {

enum class ItemId : std::uint32_t {};
using ItemSet = IdVector<ItemId, bool>;

/// For each node and value of a program, what must run for it to come out the same. Pruning slices along these edges.
///
/// A node depends on its inputs, the regions (branches and loops) around it, the writes that may reach its inputs and,
/// if it draws random numbers, all earlier draws. Module state depends on all writes to it, as the next call sees them.
/// A region's result depends only on the matching results of its blocks, so a region can be kept in part.
struct DependenceGraph {
  /// A vertex: a node or a value. With both null, it is an attribute, a history of writes, or a block's raises.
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
    ItemId history;  ///< An item that depends on this draw and on all the draws before it.
  };

  IdVector<ItemId, Item> items;
  std::unordered_map<const void*, ItemId> id_of;  ///< For nodes and values.
  Rows<ItemId, ItemId> needs;
  Rows<ItemId, ItemId> needed_by;
  std::map<std::pair<const void*, std::string>, Slot> slots;
  std::vector<Draw> draws;
  IdVector<LocationId, std::vector<const jit::Node*>> writers;  ///< In program order.
};

/// `counts(node)` says whether the original model really runs a random node; the executor drops unused ones. Every
/// module that the program touches must be in `program.attributes`.
DependenceGraph find_dependences(const Program& program, const Effects& effects, const Locations& locations,
                                 const std::function<bool(const jit::Node*)>& counts);

/// Adds to `set` all that `edges` lead to from `starts`, without passing through what is in it already.
void add_reachable(const Rows<ItemId, ItemId>& edges, std::span<const ItemId> starts, ItemSet& set);

/// The last position at which a write may still show in what `reader` reads from `value`.
std::size_t horizon(const Effects& effects, const Locations& locations, const jit::Node* reader,
                    const jit::Value* value);

}  // namespace cleave
