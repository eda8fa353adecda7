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

/// For each label, the names in its `cover`. Omits single nodes if modules hold most.
std::unordered_map<std::size_t, std::vector<std::string_view>> main_names(const std::vector<Leaf>& leaves);

/// For each label, its `main_names` abridged to `width`: "conv1, bn1 ... layer3".
std::unordered_map<std::size_t, std::string> summaries(const std::vector<Leaf>& leaves, std::size_t width);

/// The same for one label's names. It takes a second line for the last name where one line would shorten them.
std::vector<std::string> summary_lines(const std::vector<std::string_view>& names, std::size_t width);

/// "latency" or "time of the busiest device".
std::string_view objective_label(const Plan& plan);

/// Sentences on the size of the plan, its bottleneck, its distance from the bound, and how far to trust its figures.
std::vector<std::string> findings(const Plan& plan);

/// The bytes sent between two stages, by their indices. The indices after the last stage stand for `kTerminals`:
/// inputs, outputs, and weights read from another device. Dependent stages on one device have an edge of 0 bytes.
using Edges = std::map<std::pair<std::size_t, std::size_t>, Bytes>;

inline constexpr std::array<std::string_view, 3> kTerminals{"input", "output", "weights"};

Edges edges_of(const Plan& plan);

/// When each located node starts. A stage first receives its transfers, and a node first waits for its fetch.
std::vector<Seconds> starts_of(const Plan& plan, const Located& located);

}  // namespace cleave
