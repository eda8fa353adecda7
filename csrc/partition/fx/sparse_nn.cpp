#include <algorithm>

#include "cost/evaluate.h"
#include "cost/memory.h"
#include "cost/memory_estimate.h"
#include "cost/staging.h"
#include "partition/fx/fx.h"
#include "support/fail.h"
#include "support/text.h"

namespace cleave {
namespace {

constexpr std::size_t kSteps = 1'000'000;

bool looks_up_a_table(const TaskGraph& graph, TaskId root) {
  for (const TaskId id : graph.subtree(root)) {
    if (graph.tasks[id].op.starts_with("aten::embedding") || graph.tasks[id].op.starts_with("aten::_embedding_bag")) {
      return true;
    }
  }
  return false;
}

/// For each node, the embedding lookup that it is or that it alone feeds, as a bag's offsets do. kNone if it is dense.
IdVector<NodeId, NodeId> tables_served(const FxJob& job, const TaskGraph& graph) {
  const Problem& problem = job.problem;
  IdVector<NodeId, NodeId> served(problem.nodes.size(), kNone<NodeId>);
  for (std::size_t at = served.size(); at-- > 0;) {
    const auto node = static_cast<NodeId>(at);
    if (looks_up_a_table(graph, job.task[node])) {
      served[node] = node;
      // In a scripted bag, a check before the lookup may be the table's first user, which decides the table's home.
      for (const TensorId id : problem.touched[node]) {
        const NodeId maker = problem.tensors[id].maker;
        const Bytes size = maker == kNone<NodeId> ? 0 : problem.nodes[maker].least.size;
        // All that an operator in a branch hands the lookup is one tensor, which may so be larger than the table.
        if (problem.nodes[node].load.size < std::min(size, static_cast<Bytes>(problem.tensors[id].bytes)) &&
            problem.nodes[maker].allowed == problem.nodes[node].allowed) {
          served[maker] = node;
        }
      }
    } else if (const auto users = problem.after[node]; !users.empty() && served[node] == kNone<NodeId>) {
      const NodeId table = served[users.front()];
      const bool serves = table != kNone<NodeId> && problem.nodes[node].allowed == problem.nodes[table].allowed &&
                          std::ranges::all_of(users, [&](NodeId user) { return served[user] == table; });
      served[node] = serves ? table : kNone<NodeId>;
    }
  }
  return served;
}

/// The devices that take tables: all but the overflow.
std::vector<DeviceId> equal_devices(const Devices& devices) {
  std::vector<DeviceId> result;
  for (const DeviceId id : devices.offered()) {
    if (id != devices.overflow()) {
      if (devices.capacity(id) != devices.capacity(DeviceId{})) {
        fail_to_place(
            "sparse_nn needs devices of one size, and {} has {} where {} has {}\n  give them the same memory, or use "
            "the strategy auto",
            devices[id].name, format_bytes(devices.capacity(id)), devices[DeviceId{}].name,
            format_bytes(devices.capacity(DeviceId{})));
      }
      result.push_back(id);
    }
  }
  return result;
}

/// Packs the tables onto devices that each also hold the dense nodes. Those carry the placeholder label `dense_`.
class Packer {
 public:
  Packer(const FxJob& job, const Lowering& lowering)
      : job_(job),
        devices_(equal_devices(lowering.devices)),
        dense_(job.problem.devices.next_id()),
        labels_(job.problem.nodes.size()),
        with_dense_(job.problem) {
    const IdVector<NodeId, NodeId> served = tables_served(job, lowering.graph);
    for (const NodeId node : job.problem.nodes.ids()) {
      if (served[node] != kNone<NodeId>) {
        parts_[served[node]].push_back(node);
        if (served[node] == node) {
          tables_.push_back(node);
        }
      } else if (job.problem.allows(node, devices_.front())) {
        labels_[node] = dense_;
        with_dense_.add(node);
      } else {
        labels_[node] = job.problem.fastest(node);
      }
    }
    if (tables_.empty()) {
      fail_to_place(
          "the model has no embedding tables, and does not fit one device\n  use the strategy auto or size_based");
    }
    if (with_dense_.bytes() > job.problem.devices[devices_.front()].capacity) {
      fail_to_place(
          "sparse_nn copies the dense part to each device, and it needs {} where a device has {}\n  use the strategy "
          "auto, which cuts it",
          format_bytes(with_dense_.bytes()), format_bytes(job.problem.devices[devices_.front()].capacity));
    }
  }

  /// Packs in program order and largest first, and then moves and swaps tables among the devices that those took
  /// while the critical path falls.
  std::optional<Solution> run() {
    pack();
    std::ranges::stable_sort(tables_, std::greater{}, [&](NodeId node) { return job_.problem.nodes[node].load.size; });
    pack();
    for (Seconds before = kForever; best_cost_ < before;) {
      before = best_cost_;
      for (auto table = tables_.begin(); table != tables_.end() && steps_ < kSteps; ++table) {
        for (std::size_t at = 0; at < used_; ++at) {
          try_change(*table, devices_[at], *table);
        }
        for (auto other = tables_.begin(); other != table; ++other) {
          try_change(*table, best_labels_[*other], *other);
        }
      }
    }
    return std::move(best_);
  }

 private:
  void label(NodeId table, DeviceId device) {
    for (const NodeId node : parts_[table]) {
      labels_[node] = device;
    }
  }

  /// Each table goes to the first device with room.
  void pack() {
    std::vector<MemoryEstimate> estimates(devices_.size(), with_dense_);
    for (const NodeId table : tables_) {
      std::size_t at = 0;
      for (; at < devices_.size(); ++at) {
        for (const NodeId node : parts_[table]) {
          estimates[at].add(node);
        }
        if (job_.problem.allows(table, devices_[at]) && estimates[at].bytes() <= job_.room[devices_[at]]) {
          break;
        }
        for (const NodeId node : parts_[table]) {
          estimates[at].remove(node);
        }
      }
      if (at == devices_.size() && (job_.overflow == kNone<DeviceId> || !job_.problem.allows(table, job_.overflow))) {
        return;
      }
      label(table, at == devices_.size() ? job_.overflow : devices_[at]);
      used_ = std::clamp(at + 1, used_, devices_.size());
    }
    consider();
  }

  /// Tries moving `table` to `device` and, if `other` is a different table, moving that to where `table` was.
  void try_change(NodeId table, DeviceId device, NodeId other) {
    const DeviceId home = best_labels_[table];
    if (home == device || home == job_.overflow || device == job_.overflow || steps_ >= kSteps) {
      return;
    }
    steps_ += labels_.size();
    labels_ = best_labels_;
    label(other, home);
    label(table, device);
    const auto fits_on = [&](DeviceId id) {
      MemoryEstimate estimate = with_dense_;
      return std::ranges::all_of(tables_, [&](NodeId each) {
        return labels_[each] != id || std::ranges::all_of(parts_[each], [&](NodeId node) {
                 return estimate.try_add(node, id, job_.room[id]);
               });
      });
    };
    if (fits_on(device) && fits_on(home)) {
      consider();
    }
  }

  void consider() {
    Solution solution = stages_for(job_.problem, labels_);
    std::ranges::replace(solution.device, dense_, devices_.front());
    // A table's result counts as sent even to the dense part beside it, since the copies elsewhere need it too.
    const Seconds cost =
        dataflow_latency(job_.problem, solution, job_.problem.link_cost(devices_.back(), devices_.front()));
    if (is_better(cost, best_cost_)) {
      best_cost_ = cost;
      best_labels_ = labels_;
      best_ = std::move(solution);
    }
  }

  const FxJob& job_;
  std::vector<DeviceId> devices_;
  DeviceId dense_;
  NodeLabels labels_;
  MemoryEstimate with_dense_;
  std::vector<NodeId> tables_;
  std::map<NodeId, std::vector<NodeId>> parts_;  ///< Each table, with the nodes that serve it alone.
  std::size_t used_ = 0;
  std::size_t steps_ = 0;
  NodeLabels best_labels_;
  std::optional<Solution> best_;
  Seconds best_cost_ = kForever;
};

/// Copies the first device's stages without tables to each other device that has a table.
void copy_dense_stages(const Lowering& lowering, Placement& placement) {
  const TaskGraph& graph = lowering.graph;
  std::vector<bool> has_table(graph.tasks.size());
  DeviceSet with_tables;
  for (const TaskId task : lowering.task_of) {
    if (looks_up_a_table(graph, task)) {
      has_table[placement.partition[graph.top_of(task)]] = true;
      with_tables.set(index(placement.device[task]));
    }
  }
  for (const DeviceId id : lowering.devices.offered()) {
    if (id == DeviceId{} || id == lowering.devices.overflow() || !with_tables[index(id)]) {
      continue;
    }
    Labels copy = placement.device;
    for (const TaskId task : graph.top_level) {
      if (placement.device[task] == DeviceId{} && !has_table[placement.partition[task]]) {
        assign(graph, lowering.devices, task, id, copy);
      }
    }
    if (const Bytes peak = peaks(graph, lowering.devices, relabelled(graph, placement, copy))[id];
        peak > lowering.devices.capacity(id)) {
      fail_to_place(
          "{} would need {} for its tables and a copy of the dense part, and has {}\n  use the strategy auto, which "
          "makes no copies",
          lowering.devices[id].name, format_bytes(peak), format_bytes(lowering.devices.capacity(id)));
    }
    placement.copies.push_back(std::move(copy));
  }
}

}  // namespace

Placement place_sparse_nn(const Lowering& lowering, const StrategyOptions& /*options*/) {
  Placement placement = run_fx_strategy(
      lowering, "sparse_nn", [&](const FxJob& job) { return Packer(job, lowering).run(); }, /*keeps_stages=*/true);
  copy_dense_stages(lowering, placement);
  return placement;
}

}  // namespace cleave
