#include "partition/search/incremental_evaluator.h"

#include <algorithm>
#include <cmath>
#include <ranges>

#include "cost/evaluate.h"

namespace cleave {
namespace {

constexpr double kShareOfAllWork = 0.03;
constexpr std::size_t kMemoryLevels = 64;  // Few enough that a removal soon finds the next largest.

}  // namespace

IncrementalEvaluator::IncrementalEvaluator(const Problem& problem, const DeviceBytes& room, const Solution& start)
    : problem_(problem),
      room_(room),
      serial_(problem.is_serial()),
      overlaps_(problem.objective == Objective::kLatency && !serial_),
      solution_(start),
      stages_(start.device.size()),
      devices_(problem.devices.size(), {.memory = MemoryEstimate(problem, &Problem::Node::load, kMemoryLevels)}),
      schedule_(problem.devices.size()),
      marked_(problem.tensors.size(), false) {
  for (const StageId stage : stages_.ids()) {
    order_.push_back(stage);
  }
  renumber();
  for (const NodeId node : problem.nodes.ids()) {
    count_node(node, 1);
    for (const NodeId earlier : problem.before[node]) {
      count_edge(start.stage[earlier], start.stage[node], 1);
    }
  }
  for (const TensorId tensor : problem.tensors.ids()) {
    charge_tensor(tensor, 1);
  }
  keep();
  steps_ = 0;
}

void IncrementalEvaluator::charge_tensor(TensorId tensor, int sign) {
  steps_ += 1 + problem_.readers[tensor].size();
  charge(
      problem_, solution_, tensor, [&](StageId stage) { return stages_[stage].rank; },
      [&](StageId stage, Seconds time) {
        stages_[stage].busy += sign * time;
        devices_[solution_.device[stage]].busy += sign * time;
        paid_.emplace_back(stage, sign * time);
      });
}

void IncrementalEvaluator::count_node(NodeId node, int sign) {
  Stage& stage = stages_[solution_.stage[node]];
  const DeviceId id = solution_.device_of(node);
  Device& device = devices_[id];
  filled_ -= stage.nodes > 0 ? 1 : 0;
  stage.nodes += sign;
  filled_ += stage.nodes > 0 ? 1 : 0;
  stage.busy += sign * problem_.time(node, id);
  device.nodes += sign;
  device.busy += sign * problem_.time(node, id);
  if (sign > 0) {
    device.memory.add(node);
  } else {
    device.memory.remove(node);
  }
}

void IncrementalEvaluator::count_edge(StageId from, StageId to, int sign) {
  if (from == to || !overlaps_) {
    return;
  }
  std::vector<std::pair<StageId, int>>& sources = stages_[to].sources;
  const auto found = std::ranges::find(sources, from, &std::pair<StageId, int>::first);
  if (found == sources.end()) {
    sources.emplace_back(from, sign);
    return;
  }
  found->second += sign;
  if (found->second == 0) {
    *found = sources.back();
    sources.pop_back();
  }
}

void IncrementalEvaluator::relabel(NodeId node, StageId to) {
  const StageId from = solution_.stage[node];
  count_node(node, -1);
  solution_.stage[node] = to;
  count_node(node, 1);
  steps_ += 4;
  if (overlaps_) {
    for (const NodeId earlier : problem_.before[node]) {
      count_edge(solution_.stage[earlier], from, -1);
      count_edge(solution_.stage[earlier], to, 1);
    }
    for (const NodeId later : problem_.after[node]) {
      count_edge(from, solution_.stage[later], -1);
      count_edge(to, solution_.stage[later], 1);
    }
    steps_ += problem_.before[node].size() + problem_.after[node].size();
  }
}

StageId IncrementalEvaluator::open(std::size_t rank, DeviceId device) {
  if (spare_.empty()) {
    spare_.push_back(stages_.add({}));
    solution_.device.add(device);
  }
  const StageId stage = spare_.back();
  spare_.pop_back();
  solution_.device[stage] = device;
  stages_[stage].busy = 0;
  order_.insert(order_.begin() + static_cast<std::ptrdiff_t>(rank), stage);
  renumber();
  return stage;
}

void IncrementalEvaluator::move(std::span<const NodeId> nodes, StageId to) {
  affected_.clear();
  for (const NodeId node : nodes) {
    for (const TensorId tensor : problem_.touched[node]) {
      if (!marked_[tensor]) {
        marked_[tensor] = true;
        affected_.push_back(tensor);
        charge_tensor(tensor, -1);
      }
    }
  }
  for (const NodeId node : nodes) {
    moved_.emplace_back(node, solution_.stage[node]);
    relabel(node, to);
  }
  for (const TensorId tensor : affected_) {
    marked_[tensor] = false;
    charge_tensor(tensor, 1);
  }
}

bool IncrementalEvaluator::swap_stages(std::size_t rank) {
  const StageId first = order_[rank];
  const StageId second = order_[rank + 1];
  // On one device, the order decides which of the two pays for a tensor.
  if (!overlaps_ || solution_.device[first] == solution_.device[second] ||
      std::ranges::count(stages_[second].sources, first, &std::pair<StageId, int>::first) > 0) {
    return false;
  }
  std::swap(order_[rank], order_[rank + 1]);
  std::swap(stages_[first].rank, stages_[second].rank);
  return true;
}

Seconds IncrementalEvaluator::latency() {
  schedule_.clear();
  for (const StageId id : order_) {
    if (Stage& stage = stages_[id]; stage.nodes > 0) {
      Seconds ready = 0;
      for (const auto& [source, edges] : stage.sources) {
        ready = std::max(ready, stages_[source].done);
      }
      const DeviceId device = solution_.device[id];
      stage.done = schedule_.run(device, problem_.devices[device].blocking, ready, stage.busy);
    }
  }
  steps_ += order_.size();
  return schedule_.end();
}

IncrementalEvaluator::Score IncrementalEvaluator::score() {
  Score score;
  Seconds all = 0;
  Seconds most = 0;
  for (const DeviceId id : devices_.ids()) {
    const Device& device = devices_[id];
    score.excess += std::max<Bytes>(0, device.memory.bytes() - room_[id]);
    all += device.busy;
    most = std::max(most, device.busy);
  }
  steps_ += 4 + (devices_.size() / 2);
  if (problem_.objective == Objective::kLatency) {
    score.value = serial_ ? all : latency();
    score.smooth = score.value + (kShareOfAllWork * all);
    return score;
  }
  double powers = 0;  // The 16-norm.
  for (const Device& device : devices_) {
    double power = most > 0 ? device.busy / most : 0;
    for (int i = 0; i < 4; ++i) {
      power *= power;
    }
    powers += power;
  }
  score.value = most;
  score.smooth = most * std::sqrt(std::sqrt(std::sqrt(std::sqrt(powers))));
  return score;
}

void IncrementalEvaluator::keep() {
  moved_.clear();
  paid_.clear();
  drop_empty_stages();
}

void IncrementalEvaluator::undo() {
  for (const auto& [node, stage] : std::views::reverse(moved_)) {
    relabel(node, stage);
  }
  for (const auto& [stage, time] : paid_) {
    stages_[stage].busy -= time;
    devices_[solution_.device[stage]].busy -= time;
  }
  keep();
}

void IncrementalEvaluator::drop_empty_stages() {
  if (filled_ < order_.size()) {
    std::ranges::copy_if(order_, std::back_inserter(spare_), [&](StageId id) { return stages_[id].nodes == 0; });
    std::erase_if(order_, [&](StageId id) { return stages_[id].nodes == 0; });
    renumber();
  }
}

void IncrementalEvaluator::renumber() {
  for (std::size_t rank = 0; rank < order_.size(); ++rank) {
    stages_[order_[rank]].rank = rank;
  }
  steps_ += order_.size() / 2;
}

}  // namespace cleave
