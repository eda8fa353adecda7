#pragma once

#include <cleave/plan.h>

#include <string>
#include <vector>

namespace cleave {

/// A sentence for each cut that has a weight, a module or a node of this name. The empty name stands for all.
std::vector<std::string> describe_cuts(const Plan& plan, const std::string& name);

/// The first few of those sentences, and a count of the rest.
std::vector<std::string> summarise_cuts(const Plan& plan);

}  // namespace cleave
