#pragma once

#include "cost/problem.h"

namespace cleave {

/// One of an endless series of topological orders. Number 0 is that of the ids. The others follow branches to their
/// end or stay level, from the front or from the back, with ties broken at random.
std::vector<NodeId> topological_order(const Problem& problem, std::size_t number);

}  // namespace cleave
