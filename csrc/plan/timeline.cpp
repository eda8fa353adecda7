#include <algorithm>
#include <unordered_map>

#include "cost/schedule.h"
#include "plan/modules.h"
#include "plan/parts.h"

namespace cleave {
namespace {

void add_durations(Plan& plan) {
  const Located located = locate(plan);
  for (std::size_t i = 0; i < located.nodes.size(); ++i) {
    plan.stages[located.leaves[i].label].time += located.nodes[i]->wait + located.nodes[i]->time;
  }
  std::unordered_map<std::string_view, Seconds> transferring;
  for (const Plan::Transfer& transfer : plan.transfers) {
    transferring[transfer.to == "output" ? transfer.from : transfer.to] += transfer.time;
  }
  for (Plan::Stage& stage : plan.stages) {
    stage.time += transferring[stage.name];
  }
}

}  // namespace

void schedule_stages(const TaskGraph& graph, const Devices& devices, const Placement& placement,
                     const std::vector<Stage>& stages, Plan& plan) {
  add_durations(plan);

  // A task without operators takes no time, so it is done when all that it depends on is.
  IdVector<TaskId, Seconds> done(graph.tasks.size());
  const auto pass_on = [&](TaskId task) {
    for (const TaskId earlier : graph.tasks[task].after) {
      done[task] = std::max(done[task], done[earlier]);
    }
  };
  const auto computes = [&](TaskId task) { return sole_device(graph, placement.device, task) != kNone<DeviceId>; };

  Schedule schedule(devices.size());
  auto next = placement.order.begin();
  for (std::size_t number = 0; number < stages.size(); ++number) {
    const Stage& stage = stages[number];
    Seconds ready = 0;
    for (const TaskId task : stage.tasks) {
      const TaskId top = graph.top_of(task);  // The stages inside a region follow one another through it.
      for (; next != placement.order.end() && (next == placement.order.begin() || *std::prev(next) != top); ++next) {
        pass_on(*next);
      }
      if (computes(task)) {
        ready = std::max(ready, done[top]);
      }
    }
    plan.stages[number].start = schedule.start(stage.device, ready);
    const bool blocks = devices.blocks(stage.device) || !placement.offloaded.empty();
    const Seconds end = schedule.run(stage.device, blocks, ready, plan.stages[number].time);
    for (const TaskId task : stage.tasks) {
      if (computes(task)) {
        done[graph.top_of(task)] = end;
      } else {
        pass_on(task);
      }
    }
  }
}

}  // namespace cleave
