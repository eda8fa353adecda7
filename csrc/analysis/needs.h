#pragma once

#include <functional>
#include <map>
#include <span>

#include "analysis/locations.h"
#include "core/rows.h"

namespace cleave {

enum class NeedId : std::uint32_t {};
using NeedSet = IdVector<NeedId, bool>;

/// What has to run for each node and value of a program to be what it is.
///
/// A node needs its inputs, the regions around it, the writes that may reach its inputs, and the draws before it if
/// it draws. For the module's state, the writes are those of the whole program, as the next call sees them. A result
/// of a region needs only the results of its blocks, so a region can be kept in part.
struct Needs {
  /// A node, a value, an attribute, or a step between them.
  struct Item {
    const jit::Node* node = nullptr;
    const jit::Value* value = nullptr;
  };

  /// An attribute, by its module and its name.
  struct Slot {
    NeedId id;
    Attribute attribute;
  };

  struct Draw {
    const jit::Node* node;
    NeedId history;  ///< It and all the draws before it.
  };

  IdVector<NeedId, Item> items;
  std::unordered_map<const void*, NeedId> id_of;  ///< For nodes and values.
  Rows<NeedId, NeedId> needs;
  Rows<NeedId, NeedId> needed_by;
  std::map<std::pair<const void*, std::string>, Slot> slots;
  std::vector<Draw> draws;
  IdVector<LocationId, std::vector<const jit::Node*>> writers;  ///< In program order.
};

/// `counts` says whether the original makes a draw, which the executor may have found unused.
/// Every module that the program touches must be among its attributes.
Needs find_needs(const Program& program, const Effects& effects, const Locations& locations,
                 const std::function<bool(const jit::Node*)>& counts);

/// Adds to `set` all that `edges` lead to from `starts`, without passing through what is in it already.
void spread(const Rows<NeedId, NeedId>& edges, std::span<const NeedId> starts, NeedSet& set);

/// The last position at which a write may still show in what `reader` reads from `value`.
std::size_t horizon(const Effects& effects, const Locations& locations, const jit::Node* reader,
                    const jit::Value* value);

}  // namespace cleave
