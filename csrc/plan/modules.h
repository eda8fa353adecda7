#pragma once

#include <cleave/plan.h>

#include <optional>
#include <string_view>
#include <unordered_map>

#include "support/ids.h"

/// Maps a plan's nodes to the model's modules. The string_views point into the names given, which must outlive them.
namespace cleave {

/// A node's module path: "layer1.0" for "encode:layer1.0/aten::add#2", if `encode` is among the methods.
std::string_view module_of(std::string_view node, const std::vector<std::string>& methods);
/// A node's operator: "aten::add" for "encode:layer1.0/aten::add#2".
std::string_view operator_of(std::string_view node);

/// The node that a piece comes from: "head/aten::linear" for "head/aten::linear@2". Any other name stays as it is.
std::string_view uncut_name(std::string_view node);

/// Whether a node only cuts tensors or puts pieces together, or is part of a decomposed one: "head/aten::cat+1".
bool is_added_by_a_cut(std::string_view node);

/// A map's entry for the path itself, or else for the nearest module around it. Null if there is none.
const std::pair<const std::string, std::string>* entry_for(const std::map<std::string, std::string>& map,
                                                           std::string path);

/// A node as a leaf of the tree of modules. Its label is what to group by, such as the index of its device or stage.
struct Leaf {
  /// The path of each module around it, outermost first and without the root, and then its own name.
  std::vector<std::string_view> holders;
  std::size_t label = 0;

  Leaf(std::string_view module, std::string_view name, std::size_t label);
  [[nodiscard]] std::string_view name() const { return holders.back(); }
};

using Cover = std::vector<std::pair<std::string_view, std::size_t>>;

/// Summarizes the leaves in the fewest names: a module stands for all its leaves if they share a label. In leaf order.
Cover cover(const std::vector<Leaf>& leaves);

/// The nodes of a plan that are in a stage, in running order.
struct Located {
  std::vector<const Plan::Node*> nodes;
  std::vector<Leaf> leaves;  ///< One for each node, labelled with the index of its stage.
};

Located locate(const Plan& plan);

/// The index of a stage's device in `plan.devices`, or `plan.devices.size()` if it is not listed.
std::size_t device_of(const Plan& plan, std::size_t stage);

/// The bytes that a plan may use on a device, or nothing if it has no limit.
std::optional<Bytes> capacity_of(const Plan::Device& device);

/// The same leaves, labelled with their stages' devices.
std::vector<Leaf> by_device(const Plan& plan, std::vector<Leaf> leaves);

}  // namespace cleave
