#pragma once

#include <cleave/plan.h>

#include <vector>

#include "frontend/analysis.h"
#include "graph/placement.h"
#include "transform/split/relocate.h"

namespace cleave {

/// A plan with its names resolved to the tasks, weights and devices of an analysis.
struct Layout {
  Placement placement;
  std::vector<Stage> stages;
  IdVector<DeviceId, c10::Device> devices;
  Bytes spare_on_host = kUnlimited;  ///< For weights that were to stay in the model's file, and have none.
};

/// Resolves a plan's names, and verifies it. With `needs_devices`, its devices must be present.
Layout layout_of(const Plan& plan, const Analysis& analysis, bool needs_devices);

/// What the host of a plan with weights in a file has to spare.
Bytes spare_on_host(const Plan& plan);

/// Throws if the weights that could not stay in a file need more than `spare` of the host.
void check_room_without_file(const Relocator& relocator, Bytes spare);

/// Whether a value holds any of these weights.
bool holds_any(const c10::IValue& value, const Analysis& analysis, const Offloaded& weights);

/// The attribute in which a split module carries its plan, so that every way of saving keeps it.
inline constexpr const char* kPlanAttribute = "_cleave_plan";

/// A split with shards has this attribute. For each sharded weight it lists the paths that the weight has in the
/// `state_dict`, the dimension that is cut, and the root's attributes with the shards.
inline constexpr const char* kShardsAttribute = "_cleave_shards";

/// Builds the split module. The analysed methods call one function a stage; the root's other methods follow the
/// weights from device to device. `analysis` is used up, as its graphs become the new methods.
jit::Module rewrite(const jit::Module& module, Analysis analysis, const Layout& layout, Relocation relocation);

void mark_as_split(const jit::Module& module);

/// Whether a class is that of a split module, or has one among its submodules.
bool is_split(const c10::ClassType& type);

/// Builds the split form of a bare graph, analysed with `weights_stay`. The stages become functions of `unit`, and
/// read lasting device copies of the weights. `analysis` is used up, as its graph becomes the result.
std::shared_ptr<jit::Graph> rewrite_graph(Analysis analysis, const Layout& layout, jit::CompilationUnit& unit);

}  // namespace cleave
