#pragma once

#include <functional>
#include <map>
#include <string_view>
#include <vector>

#include "cost/lowering.h"
#include "graph/options.h"
#include "graph/placement.h"

namespace cleave {

/// What happens to the weights that the devices have no room for.
enum class Overflow : std::uint8_t { kAuto, kStream, kCompute };

/// A config as a strategy needs it: with the keys that name nodes and costs resolved against one graph.
struct StrategyOptions {
  PlanOptions keys{};
  CostModel model{};
  std::map<TaskId, std::int64_t> node_to_partition{};
  Overflow overflow = Overflow::kAuto;
  bool is_trial = false;  ///< Nobody reads why nothing fits, so no time is spent on finding out how much is lacking.
};

/// A placement, with the objective's value for it and a value that no placement beats.
struct Placed {
  Placement placement;
  Seconds value = 0;
  Seconds lower_bound = 0;
  std::map<TaskId, std::string> why_not_earlier{};  ///< For some operators: why they are not on an earlier device.
};

/// Throws, with the names that exist, unless there is such a strategy.
void check_strategy(std::string_view name);

/// Runs the strategy that a config names. Throws NoPlacement, with the reason, if it finds none. The strategies that
/// search also heed the memory of `others`, which are the same tasks, sized on other examples.
Placed place(const TaskGraph& graph, const Devices& devices, std::string_view strategy, const StrategyOptions& options,
             std::span<const TaskGraph> others = {});

/// Computes the objective and a lower bound for a given placement.
Placed evaluate_placement(const Lowering& lowering, Placement placement);

/// The best placement that the search finds with each weight beside its first user. It starts from the other
/// strategies'.
Placed place_automatically(const Lowering& lowering, const StrategyOptions& options);

/// For the operators that an earlier device may run, tries each layer there, and says what stands against that: the
/// bytes that are lacking, or the transfer that it would cost. A text is its kind, then a colon and the figures.
std::map<TaskId, std::string> reasons_against_earlier_devices(const Lowering& lowering, const Solution& solution);

/// `single`: everything on the first device that holds it all.
Placement place_on_single(const TaskGraph& graph, const Devices& devices, const StrategyOptions& options = {});

/// `capability`: each device in turn takes what it supports, in the fewest stages, as far as it has room.
Placement place_by_capability(const TaskGraph& graph, const Devices& devices, const StrategyOptions& options);

/// The greedy strategy: fills the devices in program order up to their exact memory, and cuts where little has to move.
/// The overflow device gets only what the others cannot hold. Nothing if the model does not fit.
std::optional<Placement> place_greedily(const TaskGraph& graph, const Devices& devices);

/// The whole program, in its own order, on one device as far as that is allowed, whether or not it fits.
Placement all_on(const TaskGraph& graph, const Devices& devices, DeviceId device);

// One placement for several examples. `others` are the same tasks as `graph`, sized on the other examples.

/// Runs `place` on `graph`, and repeats it with less memory on the devices until the placement also fits `others`.
Placed place_for_all(const TaskGraph& graph, const std::vector<TaskGraph>& others, const Devices& devices,
                     std::string_view strategy, const StrategyOptions& options);

/// Throws the error for a model that a strategy cannot place: the bytes needed and offered, the largest node, and
/// how much more memory would do, and whether it is proved that nothing fits. `fits` is the strategy, asked about
/// larger devices. `is_proved` says that its search has ruled out every placement.
[[noreturn]] void fail_to_fit(const Lowering& lowering, const std::function<bool(const Devices&)>& fits,
                              bool is_proved = false);

}  // namespace cleave
