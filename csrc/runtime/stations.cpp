#include "runtime/stations.h"

#include <algorithm>

#include "transform/relocate.h"

namespace cleave {
namespace {

std::map<std::int64_t, Stations::Delivery> deliveries_of(const Course& course, std::size_t number) {
  const Course::Step& step = course.steps[number];
  std::map<std::int64_t, std::map<std::size_t, bool>> wanted;  // By rank and output: whether a hollow one will do.
  for (const Course::Step& later : course.steps) {
    if (later.rank == step.rank || std::ranges::count(later.after, number) == 0) {
      continue;
    }
    std::map<std::size_t, bool>& outputs = wanted[later.rank];
    for (std::size_t i = 0; i < later.inputs.size(); ++i) {
      if (const auto output = std::ranges::find(step.outputs, later.inputs[i]); output != step.outputs.end()) {
        outputs.try_emplace(output - step.outputs.begin(), true).first->second &= later.only_looks_at(i);
      }
    }
  }
  std::map<std::int64_t, Stations::Delivery> deliveries;
  for (const auto& [rank, outputs] : wanted) {
    Stations::Delivery& delivery = deliveries[rank];
    for (const auto& [output, hollow] : outputs) {
      delivery.outputs.push_back(output);
      delivery.hollow.push_back(hollow);
    }
  }
  return deliveries;
}

}  // namespace

Stations stations_of(const jit::Module& split, const Plan& plan, const std::string& method,
                     const std::vector<c10::Device>& devices, std::optional<std::int64_t> rank) {
  Stations stations{split, course_of(split, plan, method, rank.has_value()), rank.value_or(0)};
  for (std::size_t i = 0; i < devices.size(); ++i) {
    if (plan.devices[i].rank == rank.value_or(plan.devices[i].rank)) {
      stations.devices.push_back(devices[i]);
    }
  }
  // The module may have been loaded with a map location, so its tensors say which devices are in use.
  const auto note = [&](c10::Device device) {
    if (device.is_cuda() && std::ranges::count(stations.with_streams, device) == 0) {
      stations.with_streams.push_back(device);
    }
  };
  for_each_tensor(split._ivalue(), [&](const at::Tensor& tensor) { note(tensor.device()); });

  const Course& course = stations.course;
  std::map<std::size_t, Relocator> copiers;  // By device, so that the stages on one share their copies.
  stations.readers.resize(course.slots.size());
  for (std::size_t number = 0; number < course.steps.size(); ++number) {
    const Course::Step& step = course.steps[number];
    stations.deliveries.push_back(deliveries_of(course, number));
    std::vector<Stations::Replica>& replicas = stations.replicas.emplace_back();
    if (step.rank != stations.rank || number == 0) {
      continue;
    }
    std::ranges::for_each(step.inputs, [&](std::size_t slot) { ++stations.readers[slot]; });
    const jit::Stack fixed =
        c10::fmap(step.inputs, [&](std::size_t slot) { return course.slots[slot].fixed.value_or(c10::IValue()); });
    replicas.push_back({std::make_unique<jit::GraphExecutor>(step.graph, step.stage), fixed, {}});
    for (std::size_t copy = 1; copy < step.devices.size(); ++copy) {
      const c10::Device from = devices[step.devices[0]];
      const c10::Device to = devices[step.devices[copy]];
      Relocator& copier = copiers.try_emplace(step.devices[copy], Relocation::kCopy).first->second;
      DeepCopy move([&](const at::Tensor& tensor) {
        const at::Tensor own = tensor.device() == from && from != to ? copier(tensor, to) : tensor;
        note(own.device());
        return own;
      });
      replicas.push_back({std::make_unique<jit::GraphExecutor>(step.graph, step.stage),
                          c10::fmap(fixed, [&](const c10::IValue& each) { return move(each); }),
                          {}});
    }
  }
  Streams::current(stations.with_streams).finish();
  // A worker's stages share its streams: the allocator reuses a block only on its own, and cuBLAS has a workspace for
  // each.
  std::map<std::size_t, Streams> by_worker;
  for (std::size_t number = 0; number < course.steps.size(); ++number) {
    const std::vector<std::size_t>& workers = course.steps[number].devices;
    for (std::size_t copy = 0; copy < stations.replicas[number].size(); ++copy) {
      const auto [streams, is_new] = by_worker.try_emplace(workers.empty() ? SIZE_MAX : workers[copy]);
      streams->second = is_new ? Streams::fresh(stations.with_streams) : streams->second;
      stations.replicas[number][copy].streams = streams->second;
    }
  }
  return stations;
}

}  // namespace cleave
