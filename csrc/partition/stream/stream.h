#pragma once

#include "cost/fetch_timeline.h"
#include "partition/strategy.h"

/// Plans that offload weights: they stay on the host or in the model's file, and their operators fetch them.
namespace cleave {

/// Why a config cannot offload weights, as the end of a sentence. Empty if it can.
std::string_view objection_to_offloading(const Devices& devices, const PlanOptions& keys);

/// `auto`: the better of its search, in which each weight stays with its first user, and of plans that offload.
Placed place_with_offloading(const Lowering& lowering, const StrategyOptions& options);

/// Schedules the fetches of a placement whose homes are given, and computes its objective.
Placed schedule_fetches(const TaskGraph& graph, std::span<const TaskGraph> others, const Devices& devices,
                        const CostModel& model, Placement placement);

/// No plan beats this, whichever weights it offloads. `known` is the value of some plan.
Seconds offloading_bound(const TaskGraph& graph, const Devices& devices, const CostModel& model, Seconds known);

// The parts of `place_with_offloading`. Their lowering leaves out the weights that may be offloaded.

/// Promising devices for the nodes. With `may_compute_on_host`, some give the host the nodes that are quicker there.
std::vector<NodeLabels> streaming_labels(const Lowering& lowering, const Costs& costs, bool may_compute_on_host);

/// Searches, for about `steps` steps, for the homes with which a timeline waits least. If nothing fits, it returns the
/// homes that need the least room. `doubt` is the weight of the waits that a link of another speed would cause.
FetchTimeline::Homes choose_homes(const Lowering& lowering, FetchTimeline& timeline, std::size_t steps, double doubt);

}  // namespace cleave
