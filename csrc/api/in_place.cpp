#include "api/in_place.h"

#include <algorithm>

#include "api/planning.h"
#include "frontend/machine.h"
#include "graph/devices.h"
#include "partition/stream/stream.h"
#include "planner/planner.h"
#include "planner/resolve.h"
#include "shard/planned.h"
#include "shard/search.h"
#include "support/guard.h"
#include "transform/fuse/planned.h"
#include "transform/stream/file_weights.h"

namespace cleave {
namespace {

/// The config's devices, with the memory that they had for `first`: they would now report less.
std::vector<Device> devices_as_in(const Plan& first, const Config& config) {
  std::vector<Device> devices = with_devices_listed(config).devices;
  for (std::size_t at = 0; at < devices.size(); ++at) {
    devices[at].name = first.devices.at(at).name;
    devices[at].memory = first.devices[at].memory;
    devices[at].reserve = first.devices[at].reserve;
    devices[at].like_cuda = first.devices[at].like_cuda;
    devices[at].segments = first.devices[at].segments;
  }
  return devices;
}

/// Where each weight of the graph is. None for a constant on the host, and for a tensor of the cache that is new.
Homes present_homes(const jit::Module& module, const Analysis& analysis, const TaskGraph& graph, const Devices& devices,
                    const Plan& first) {
  Homes homes(graph.weights.size(), kNone<DeviceId>);
  std::unordered_set<const c10::StorageImpl*> parameters;
  for (const at::Tensor& parameter : module.parameters()) {
    parameters.insert(parameter.storage().unsafeGetStorageImpl());
  }
  for (const ShardedWeight& weight : analysis.sharded) {
    for (const ShardedWeight::Shard& each : weight.shards) {
      parameters.insert(each.tensor.storage().unsafeGetStorageImpl());
    }
  }
  // Devices that share their memory, as sets of the host's cores do, can each use a weight where it is.
  const auto home_at = [&](const std::string& name) {
    const DeviceId home = devices.find(name);
    const auto shares_it = [&](DeviceId each) {
      return home != kNone<DeviceId> && devices[each].device == devices[home].device;
    };
    return std::ranges::count_if(devices.offered(), shares_it) > 1 ? kNone<DeviceId> : home;
  };
  for (const auto& [storage, id] : analysis.weight_of) {
    if (!storage->device().is_cpu() || parameters.contains(storage) || file_range_of(*storage) != nullptr) {
      homes[id] =
          file_range_of(*storage) != nullptr ? devices.find(storage->device().str()) : home_at(storage->device().str());
    }
  }
  for (const WeightId id : graph.weights.ids()) {
    const auto known = std::ranges::find(first.cache_tensors, graph.weights[id].name, &Plan::CacheTensor::name);
    if (graph.weights[id].is_cache && known != first.cache_tensors.end()) {
      homes[id] = home_at(known->device);
    }
  }
  return homes;
}

/// A weight's home is the device of its first user, so this pins that user. A weight for which that is not possible
/// loses its user: it stays where it is, and is copied on each call. A weight that is marked as offloaded needs
/// neither. Returns the bytes that the plan will count.
IdVector<DeviceId, Bytes> pin_users(const Homes& homes, const Devices& devices, TaskGraph& graph,
                                    PlanOptions& options) {
  IdVector<DeviceId, Bytes> counted(devices.size());
  for (const WeightId id : graph.weights.ids()) {
    Weight& weight = graph.weights[id];
    if (weight.first_user == kNone<TaskId> || (weight.is_cache && homes[id] == kNone<DeviceId>) ||
        weight.offload == Offload::kToFile) {
      continue;
    }
    const Task& user = graph.tasks[weight.first_user];
    if (weight.offload == Offload::kToHost ||
        (devices.is_offered(homes[id]) && !user.on_caller &&
         options.pin.try_emplace(user.name, devices[homes[id]].name).first->second == devices[homes[id]].name)) {
      counted[homes[id]] += devices.block(homes[id], weight.bytes);
    } else {
      weight.first_user = kNone<TaskId>;
    }
  }
  return counted;
}

/// Marks the weights that are on the host or in a file as offloaded, if they may be, and all others as staying.
void mark_offloaded(const Analysis& analysis, const Homes& homes, const Devices& devices, const PlanOptions& options,
                    TaskGraph& graph) {
  const bool may_offload = objection_to_offloading(devices, options).empty();
  IdVector<WeightId, bool> in_file(graph.weights.size(), false);
  for (const auto& [storage, id] : analysis.weight_of) {
    in_file[id] = file_range_of(*storage) != nullptr;
  }
  for (const WeightId id : graph.weights.ids()) {
    Weight& weight = graph.weights[id];
    if (!may_offload || !weight.can_be_offloaded() || homes[id] != devices.host()) {
      weight.offload = Offload::kNever;
    } else if (in_file[id]) {
      weight.offload = Offload::kToFile;
    } else {
      weight.offload = overflow_of(options) == Overflow::kCompute ? Offload::kNever : Offload::kToHost;
    }
  }
}

}  // namespace

jit::Module split_in_place(const jit::Module& module, Config config, const Plan& first,
                           const std::vector<shard::PlacedShards>& shards) {
  return guarded("split the module", [&] {
    config.devices = devices_as_in(first, config);
    config.max_memory.clear();
    PlanOptions options = options_of(config);
    if (first.cuts.chunks.empty() &&
        first.cuts.decomposed.empty()) {  // The caller has quicker ways to make a call fit.
      options.shard = "off";
    }
    const Examples examples = requested_examples(module, {}, config);
    const std::function<Analysis()> analyse = [&] {
      Analysis analysis = analyze_methods(module, examples.methods, analysis_options(config), examples.outlines);
      shard::use_placed_shards(analysis, shards);
      return analysis;
    };
    Analysis analysis = analyse();
    Model model = build_model(analysis, examples);

    const Devices devices(options.devices, model.source.caller);
    const auto leave_weights = [&](Analysis& own, Model& sized, PlanOptions& keys) {
      const Homes homes = present_homes(module, own, sized.graph, devices, first);
      mark_offloaded(own, homes, devices, keys, sized.graph);
      IdVector<DeviceId, Bytes> counted = pin_users(homes, devices, sized.graph, keys);
      for (const WeightId id : own.graph.weights.ids()) {
        own.graph.weights[id].first_user = sized.graph.weights[id].first_user;
      }
      return counted;
    };
    const IdVector<DeviceId, Bytes> counted = leave_weights(analysis, model, options);
    for (const DeviceId id : devices.offered()) {
      const Plan::Device& held = first.devices[index(id)];
      options.devices[index(id)].reserve =
          held.reserve + std::max<Bytes>(held.weight_bytes + held.cache_bytes - counted[id], 0);
    }
    const PlanRequest request = resolve(std::move(model), options);
    try {
      const Plan whole = plan(request);
      if (!first.groups.empty() && examples.others.empty()) {
        Analysis own = analyse();
        PlanRequest fused = fuse_request(own, request, examples,
                                         {.packs = !options.fuse_exact,
                                          .devices = devices_in(whole, request),
                                          .only_on_host = true,
                                          .ignores_constraints = true});
        leave_weights(own, fused.model, options);
        if (const std::optional<Plan> quicker = plan_if_it_fits(fused)) {
          return apply_plan(module, *quicker, std::move(own), Relocation::kShare);
        }
      }
      return apply_plan(module, whole, std::move(analysis), Relocation::kShare);
    } catch (const NoPlacement& refusal) {
      const auto adjust = [&](Analysis& own, Model& sized) { leave_weights(own, sized, options); };
      shard::CutPlan cut =
          shard::cut_to_fit({analyse, examples, analysis, request, /*may_shard=*/false, adjust}, refusal);
      return apply_plan(module, cut.plan, std::move(cut.analysis), Relocation::kShare);
    }
  });
}

}  // namespace cleave
