#pragma once

#include <array>
#include <map>
#include <unordered_map>

#include "plan/modules.h"
#include "support/ids.h"

/// What several views of a plan show.
namespace cleave {

/// A colour as "#rrggbb", on which black text can be read.
std::string_view colour_of(std::size_t device);

/// "gpu0 (cuda:0)", or just the name where that says it.
std::string label_of(const Plan::Device& device);

/// For each label, the names in a cover, as "conv1, bn1 ... layer3". Leaves are left out where there are modules.
std::unordered_map<std::size_t, std::string> summaries(const std::vector<Leaf>& leaves, std::size_t width);

/// "latency" or "busiest device".
std::string_view objective_label(const Plan& plan);

/// Sentences on the size of the plan, its bottleneck, its distance from the bound, and how far to trust its figures.
std::vector<std::string> findings(const Plan& plan);

/// The bytes that go between two stages. Past the stages' own numbers come those of the inputs, the outputs, and the
/// weights that a stage reads from another device. Stages on one device have an edge of no bytes.
using Edges = std::map<std::pair<std::size_t, std::size_t>, Bytes>;

inline constexpr std::array<std::string_view, 3> kTerminals{"input", "output", "weights"};

Edges edges_of(const Plan& plan);

/// When each located node starts. A stage first receives its transfers.
std::vector<Seconds> starts_of(const Plan& plan, const Located& located);

}  // namespace cleave
