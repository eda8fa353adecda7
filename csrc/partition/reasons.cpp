#include <fmt/format.h>

#include <algorithm>

#include "cost/evaluate.h"
#include "partition/search/labelling.h"
#include "partition/strategy.h"
#include "support/interrupt.h"
#include "support/text.h"

namespace cleave {
namespace {

constexpr std::size_t kReasoningSteps = 30'000'000;

/// The runs of nodes on one device that hold one module's weights each. There are about `most`, or fewer.
std::vector<std::span<const NodeId>> layers_of(const Lowering& lowering, const Labelling& labelling, std::size_t most) {
  const std::span<const NodeId> order = labelling.order();
  const auto module_at = [&](std::size_t at) -> const std::string& {
    return lowering.graph.tasks[lowering.task_of[order[at]]].module;
  };
  std::vector<std::span<const NodeId>> layers;
  std::size_t first = 0;
  bool has_weights = false;
  for (std::size_t at = 0; at < order.size(); ++at) {
    const bool is_heavy = lowering.problem.nodes[order[at]].least.size > 0;
    const bool is_next = at > first && (module_at(at) != module_at(at - 1) || (is_heavy && has_weights));
    if ((is_next && (at - first) * most >= order.size()) || labelling.device_at(at) != labelling.device_at(first)) {
      layers.push_back(order.subspan(first, at - first));
      first = at;
      has_weights = false;
    }
    has_weights = has_weights || is_heavy;
  }
  layers.push_back(order.subspan(first));
  return layers;
}

class Reasoner {
 public:
  Reasoner(const Lowering& lowering, const Solution& solution, const TrueMemory& memory)
      : lowering_(lowering),
        problem_(lowering.problem),
        solution_(solution),
        labelling_(problem_, solution, memory),
        value_(value_of(problem_, solution)) {}

  [[nodiscard]] const Labelling& labelling() const { return labelling_; }

  /// Empty if no earlier device may run any of the nodes.
  std::string reason_for(std::span<const NodeId> layer) {
    const DeviceId to = best_earlier_device(layer);
    if (to == kNone<DeviceId>) {
      return "";
    }
    labelling_.move(layer, to);
    std::string reason = judge_trial(to);
    labelling_.undo();
    return reason;
  }

 private:
  DeviceId best_earlier_device(std::span<const NodeId> layer) {
    std::tuple<Bytes, Seconds, DeviceId> best{kUnlimited, kForever, kNone<DeviceId>};
    for (const DeviceId to : IdRange(DeviceId{}, labelling_.device(layer.front()))) {
      if (labelling_.move(layer, to)) {
        const IncrementalEvaluator::Score score = labelling_.score();
        best = std::min(best, {score.excess, score.smooth, to});
      }
      labelling_.undo();
    }
    return std::get<DeviceId>(best);
  }

  std::string judge_trial(DeviceId to) {
    const std::string& name = lowering_.devices[to].name;
    const Solution trial = labelling_.solution();
    const DeviceBytes memory = lowering_.true_memory(trial);
    const auto lack = [&](DeviceId id) { return memory[id] - lowering_.devices.capacity(id); };
    if (const DeviceId fullest = lack(to) > 0 ? to : std::ranges::max(memory.ids(), {}, lack); lack(fullest) > 0) {
      return fmt::format("has no room on {}: with its layer there, {} would lack {} ({} bytes)", name,
                         lowering_.devices[fullest].name, format_bytes(lack(fullest)), lack(fullest));
    }
    if (!keeps_to_one_stage(problem_, trial)) {
      return fmt::format("would fit on {}, but that device may run only one stage", name);
    }
    const Seconds loss = value_of(problem_, trial) - value_;
    const std::string slower =
        loss > 0
            ? fmt::format("the {} would take {} longer",
                          problem_.objective == Objective::kLatency ? "call" : "busiest device", format_seconds(loss))
            : "the plan would be no slower";
    Seconds work = 0;
    for (const auto& [node, former] : labelling_.moved()) {
      work += problem_.time(node, to) - (problem_.objective == Objective::kLatency ? problem_.time(node, former) : 0);
    }
    if (const auto [price, tensor] = dearest_new_transfer(trial); price > 0 && (loss <= 0 || price >= work)) {
      const Problem::Tensor& sent = problem_.tensors[tensor];
      const std::string what = sent.maker == kNone<NodeId>
                                   ? "an input"
                                   : fmt::format("{} of {}", sent.weight_copy > 0 ? "a weight" : "the result",
                                                 lowering_.graph.tasks[lowering_.task_of[sent.maker]].name);
      return fmt::format("would fit on {}, but at the price of a transfer: {}, {} in {}, and {}", name, what,
                         format_bytes(static_cast<Bytes>(sent.bytes / sent.count)), format_seconds(price), slower);
    }
    if (is_better(value_, value_ + loss)) {
      return fmt::format("would fit on {}, but is quicker here: with its layer there, {}", name, slower);
    }
    return fmt::format("would fit on {} and be no slower, but stays with its stage, for fewer stages or even headroom",
                       name);
  }

  /// The tensor whose transfers cost the most more in the trial, with that cost.
  [[nodiscard]] std::pair<Seconds, TensorId> dearest_new_transfer(const Solution& trial) const {
    std::pair<Seconds, TensorId> dearest{};
    for (const auto& [node, former] : labelling_.moved()) {
      for (const TensorId id : problem_.touched[node]) {
        Seconds more = 0;
        charge(problem_, trial, id, std::identity(), [&](StageId /*stage*/, Seconds time) { more += time; });
        charge(problem_, solution_, id, std::identity(), [&](StageId /*stage*/, Seconds time) { more -= time; });
        dearest = std::max(dearest, {more, id});
      }
    }
    return dearest;
  }

  const Lowering& lowering_;
  const Problem& problem_;
  const Solution& solution_;
  Labelling labelling_;
  Seconds value_;
};

}  // namespace

std::map<TaskId, std::string> reasons_against_earlier_devices(const Lowering& lowering, const Solution& solution) {
  std::map<TaskId, std::string> reasons;
  const std::size_t most = kReasoningSteps / lowering.true_memory_steps();
  if (most < solution.device.size() ||
      std::ranges::all_of(solution.device, [](DeviceId id) { return id == DeviceId{}; })) {
    return reasons;
  }
  const TrueMemory memory{[&](const Solution& each) { return lowering.true_memory(each); }};
  Reasoner reasoner(lowering, solution, memory);
  for (const std::span<const NodeId> layer : layers_of(lowering, reasoner.labelling(), most)) {
    check_interrupt();
    const std::string reason = reasoner.reason_for(layer);
    for (const NodeId node : layer) {
      if (!reason.empty()) {
        reasons[lowering.task_of[node]] = reason;
      }
    }
  }
  return reasons;
}

}  // namespace cleave
