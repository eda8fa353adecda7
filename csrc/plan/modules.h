#pragma once

#include <cleave/plan.h>

#include <string_view>
#include <unordered_map>
#include <optional>

#include "support/ids.h"

/// From a plan's nodes to the modules that people think in. Views point into the names that they were made from.
namespace cleave {

/// "layer1.0" for "encode:layer1.0/aten::add#2", if `encode` is among the methods.
std::string_view module_of(std::string_view node, const std::vector<std::string>& methods);
/// "aten::add" for the same.
std::string_view operator_of(std::string_view node);

/// Something that has a place in the tree of modules, and a device or a stage as its label.
struct Leaf {
  /// The path of each module around it, outermost first and without the root, and then its own name.
  std::vector<std::string_view> holders;
  std::size_t label = 0;

  Leaf(std::string_view module, std::string_view name, std::size_t label);
  [[nodiscard]] std::string_view name() const { return holders.back(); }
};

using Cover = std::vector<std::pair<std::string_view, std::size_t>>;

/// The fewest modules and leaves that hold all the leaves and have one label each, in the order of the leaves.
Cover cover(const std::vector<Leaf>& leaves);

/// The nodes of a plan that are in a stage, as they run.
struct Located {
  std::vector<const Plan::Node*> nodes;
  std::vector<Leaf> leaves;  ///< Labelled with the stage's place.
};

Located locate(const Plan& plan);

/// The place of a stage's device in `devices`, or their number if it is none of them.
std::size_t device_of(const Plan& plan, std::size_t stage);

/// What a plan may use of a device, or nothing.
std::optional<Bytes> capacity_of(const Plan::Device& device);

/// The same leaves, labelled with their stages' devices.
std::vector<Leaf> by_device(const Plan& plan, std::vector<Leaf> leaves);

}  // namespace cleave
