#include "runtime/executor/loaded_plan.h"

#include <algorithm>

#include "frontend/machine.h"
#include "runtime/executor/inner_stages.h"
#include "transform/split/executor.h"
#include "transform/split/relocate.h"
#include "transform/stream/fetches.h"

namespace cleave {
namespace {

std::map<std::int64_t, LoadedPlan::Delivery> deliveries_of(const ExecutionPlan& execution, std::size_t number) {
  const ExecutionPlan::Segment& segment = execution.segments[number];
  std::map<std::int64_t, std::map<std::size_t, bool>> wanted;  // By rank and output: whether no data is needed.
  for (const ExecutionPlan::Segment& later : execution.segments) {
    if (later.rank == segment.rank || std::ranges::count(later.after, number) == 0) {
      continue;
    }
    std::map<std::size_t, bool>& outputs = wanted[later.rank];
    for (std::size_t i = 0; i < later.inputs.size(); ++i) {
      if (const auto output = std::ranges::find(segment.outputs, later.inputs[i]); output != segment.outputs.end()) {
        outputs.try_emplace(output - segment.outputs.begin(), true).first->second &= later.only_looks_at(i);
      }
    }
  }
  std::map<std::int64_t, LoadedPlan::Delivery> deliveries;
  for (const auto& [rank, outputs] : wanted) {
    LoadedPlan::Delivery& delivery = deliveries[rank];
    for (const auto& [output, hollow] : outputs) {
      delivery.outputs.push_back(output);
      delivery.hollow.push_back(hollow);
    }
  }
  return deliveries;
}

/// Gives each replica its worker's streams, and each segment with inner stages the replicas that steer them.
void assign_workers(const Plan& plan, LoadedPlan& loaded) {
  constexpr std::int64_t kMostSteering = 16;  // Each takes a stream from a pool of 32.
  const std::int64_t steering =
      std::min(requests_to_fill(plan, std::ssize(loaded.execution.used_devices())), kMostSteering);
  // A worker's stages share its streams, as cached memory and cuBLAS workspaces both belong to a single stream.
  std::map<std::size_t, Streams> by_worker;
  const auto streams_of = [&](std::size_t worker) {
    const auto [streams, is_new] = by_worker.try_emplace(worker);
    if (is_new) {
      streams->second = Streams::fresh(loaded.with_streams);
    }
    return streams->second;
  };
  for (std::size_t number = 0; number < loaded.replicas.size(); ++number) {
    const ExecutionPlan::Segment& segment = loaded.execution.segments[number];
    std::vector<LoadedPlan::Replica>& replicas = loaded.replicas[number];
    if (segment.with_calls) {
      for (const auto& [stage, device] : segment.inner_stages) {
        loaded.inner_stages.try_emplace(stage, handed_to_worker(*stage, device, streams_of(device)));
      }
      const LoadedPlan::Replica each{
          executor_for_piece(with_stand_ins(*segment.with_calls, loaded.inner_stages), ""), replicas.front().fixed, {}};
      replicas.assign(steering, each);
    }
    for (std::size_t copy = 0; copy < replicas.size(); ++copy) {
      replicas[copy].streams = streams_of(worker_of(plan, segment, copy));
    }
  }
}

}  // namespace

std::size_t worker_of(const Plan& plan, const ExecutionPlan::Segment& segment, std::size_t replica) {
  if (segment.with_calls) {
    return plan.devices.size() + 1 + replica;
  }
  return segment.devices.empty() ? plan.devices.size() : segment.devices[replica];
}

LoadedPlan load_plan(const jit::Module& split, const Plan& plan, const std::string& method,
                     const std::vector<c10::Device>& devices, std::optional<std::int64_t> rank) {
  LoadedPlan loaded{split, make_execution_plan(split, plan, method, rank.has_value()), rank.value_or(0)};
  for (std::size_t i = 0; i < devices.size(); ++i) {
    if (plan.devices[i].rank == rank.value_or(plan.devices[i].rank)) {
      loaded.devices.push_back(devices[i]);
    }
  }
  // The module may have been loaded with a map location, so its tensors say which devices are in use.
  const auto note = [&](c10::Device device) {
    if (std::ranges::count(loaded.with_streams, device) == 0 && behaves_as_cuda(device)) {
      loaded.with_streams.push_back(device);
    }
  };
  for_each_tensor(split._ivalue(), [&](const at::Tensor& tensor) { note(tensor.device()); });

  const ExecutionPlan& execution = loaded.execution;
  std::map<std::size_t, Relocator> copiers;  // One per device, so that its stages share weight copies.
  loaded.readers.resize(execution.slots.size());
  for (std::size_t number = 0; number < execution.segments.size(); ++number) {
    const ExecutionPlan::Segment& segment = execution.segments[number];
    loaded.deliveries.push_back(deliveries_of(execution, number));
    std::vector<LoadedPlan::Replica>& replicas = loaded.replicas.emplace_back();
    if (segment.rank != loaded.rank || number == 0) {
      continue;
    }
    for (const std::size_t slot : segment.inputs) {
      ++loaded.readers[slot];
    }
    const jit::Stack fixed = c10::fmap(
        segment.inputs, [&](std::size_t slot) { return execution.slots[slot].fixed.value_or(c10::IValue()); });
    const std::shared_ptr<jit::Graph> code = plan.homes.empty() ? segment.graph : segment.graph->copy();
    const bool fetches = !plan.homes.empty() && overlap_fetches(*code);
    replicas.push_back({executor_for_piece(code, segment.stage), fixed, {}});
    if (fetches && segment.devices.size() == 1 && !segment.in_turn) {
      std::vector<bool> is_fixed;
      std::ranges::transform(segment.inputs, std::back_inserter(is_fixed),
                             [&](std::size_t slot) { return execution.slots[slot].fixed.has_value(); });
      replicas.back().lockstep = Lockstep::of(*code, is_fixed);
    }
    for (std::size_t copy = 1; copy < segment.devices.size(); ++copy) {
      const c10::Device from = devices[segment.devices[0]];
      const c10::Device to = devices[segment.devices[copy]];
      Relocator& copier = copiers.try_emplace(segment.devices[copy], Relocation::kCopy).first->second;
      DeepCopy move([&](const at::Tensor& tensor) {
        const at::Tensor own = tensor.device() == from && from != to ? copier(tensor, to) : tensor;
        note(own.device());
        return own;
      });
      replicas.push_back({executor_for_piece(segment.graph, segment.stage),
                          c10::fmap(fixed, [&](const c10::IValue& each) { return move(each); }),
                          {}});
    }
  }
  Streams::current(loaded.with_streams).finish();
  assign_workers(plan, loaded);
  return loaded;
}

}  // namespace cleave
