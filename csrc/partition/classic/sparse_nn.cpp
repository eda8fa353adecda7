#include <algorithm>

#include "core/fail.h"
#include "core/text.h"
#include "cost/evaluate.h"
#include "cost/memory.h"
#include "cost/schedule.h"
#include "partition/classic/classic.h"
#include "partition/classic/ledger.h"

namespace cleave {
namespace {

bool looks_up_a_table(const TaskGraph& graph, TaskId root) {
  for (const TaskId id : graph.subtree(root)) {
    if (graph.tasks[id].op.starts_with("aten::embedding") || graph.tasks[id].op.starts_with("aten::_embedding_bag")) {
      return true;
    }
  }
  return false;
}

/// For each node, the table that it is or that it alone serves, as the offsets of a bag do. None for a dense node.
IdVector<NodeId, NodeId> tables_served(const Job& job, const TaskGraph& graph) {
  const Problem& problem = job.problem;
  IdVector<NodeId, NodeId> served(problem.nodes.size(), kNone<NodeId>);
  for (std::size_t at = served.size(); at-- > 0;) {
    const auto node = static_cast<NodeId>(at);
    if (looks_up_a_table(graph, job.task[node])) {
      served[node] = node;
    } else if (const std::span<const NodeId> users = problem.after[node]; !users.empty()) {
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
        fail("sparse_nn needs devices of one size, and {} has {} where {} has {}\n  give them the same memory, or use "
             "the strategy auto",
             devices[id].name, format_bytes(devices.capacity(id)), devices[DeviceId{}].name,
             format_bytes(devices.capacity(DeviceId{})));
      }
      result.push_back(id);
    }
  }
  return result;
}

/// Packs the tables beside a copy of the dense nodes, whose label is no device until the end.
class Packer {
 public:
  Packer(const Job& job, const Lowering& lowering)
      : job_(job),
        devices_(equal_devices(lowering.devices)),
        dense_(job.problem.devices.next_id()),
        labels_(job.problem.nodes.size()),
        with_dense_(job.problem) {
    const IdVector<NodeId, NodeId> served = tables_served(job, lowering.graph);
    for (const NodeId node : job.problem.nodes.ids()) {
      if (served[node] != kNone<NodeId>) {
        parts_[served[node]].push_back(node);
        tables_.insert(tables_.end(), served[node] == node ? 1 : 0, node);
      } else if (job.problem.allows(node, devices_.front())) {
        labels_[node] = dense_;
        with_dense_.add(node);
      } else {
        labels_[node] = job.problem.fastest(node);
      }
    }
    if (tables_.empty()) {
      fail("the model has no embedding tables, and does not fit one device\n  use the strategy auto or size_based");
    }
    if (with_dense_.bytes() > job.problem.devices[devices_.front()].capacity) {
      fail("sparse_nn copies the dense part to each device, and it needs {} where a device has {}\n  use the strategy "
           "auto, which cuts it",
           format_bytes(with_dense_.bytes()), format_bytes(job.problem.devices[devices_.front()].capacity));
    }
  }

  /// The quickest of three packings: in program order, largest first, and evenly over as many devices as those took.
  std::optional<Solution> run() {
    std::size_t used = pack(devices_.size(), /*evenly=*/false);
    std::ranges::stable_sort(tables_, std::greater{}, [&](NodeId node) { return job_.problem.nodes[node].load.size; });
    used = std::max(used, pack(devices_.size(), /*evenly=*/false));
    pack(used == 0 ? devices_.size() : used, /*evenly=*/true);
    return std::move(best_);
  }

 private:
  /// Returns the number of devices that it took, or zero if the tables do not fit.
  std::size_t pack(std::size_t count, bool evenly) {
    std::vector<Ledger> ledgers(count, with_dense_);
    std::vector<std::pair<double, std::size_t>> order;  // The bytes that each device's tables send, and the device.
    for (std::size_t at = 0; at < count; ++at) {
      order.emplace_back(0, at);
    }
    std::size_t used = 0;
    for (const NodeId table : tables_) {
      const auto found = std::ranges::find_if(order, [&](const auto& each) {
        Ledger& ledger = ledgers[each.second];
        const DeviceId device = devices_[each.second];
        std::ranges::for_each(parts_[table], [&](NodeId node) { ledger.add(node); });
        const bool fits = job_.problem.allows(table, device) && ledger.bytes() <= job_.room[device];
        if (!fits) {
          std::ranges::for_each(parts_[table], [&](NodeId node) { ledger.remove(node); });
        }
        return fits;
      });
      if (found == order.end() && (job_.overflow == kNone<DeviceId> || !job_.problem.allows(table, job_.overflow))) {
        return 0;
      }
      for (const NodeId node : parts_[table]) {
        labels_[node] = found == order.end() ? job_.overflow : devices_[found->second];
      }
      used = found == order.end() ? count : std::max(used, found->second + 1);
      for (const TensorId id : job_.problem.touched[table]) {
        if (evenly && found != order.end() && job_.problem.tensors[id].maker == table) {
          found->first += job_.problem.tensors[id].bytes;
        }
      }
      std::ranges::sort(order);
    }
    Solution solution = stages_for(job_.problem, labels_);
    std::ranges::replace(solution.device, dense_, devices_.front());
    // A table's result counts as sent even to the dense part beside it, since the copies elsewhere need it too.
    const Seconds cost = dataflow_latency(job_.problem, solution, job_.problem.cheapest_wire(devices_.front()));
    if (is_better(cost, best_cost_)) {
      best_cost_ = cost;
      best_ = std::move(solution);
    }
    return used;
  }

  const Job& job_;
  std::vector<DeviceId> devices_;
  DeviceId dense_;
  NodeLabels labels_;
  Ledger with_dense_;
  std::vector<NodeId> tables_;
  std::map<NodeId, std::vector<NodeId>> parts_;  ///< Each table, with the nodes that serve it alone.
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
      has_table[placement.partition[task]] = true;
      with_tables.set(index(placement.device[task]));
    }
  }
  for (const DeviceId id : lowering.devices.offered()) {
    if (id == DeviceId{} || id == lowering.devices.overflow() || !with_tables[index(id)]) {
      continue;
    }
    Placement copy{placement.device, placement.order};
    for (const TaskId task : graph.top_level) {
      if (placement.device[task] == DeviceId{} && !has_table[placement.partition[task]]) {
        assign(graph, lowering.devices, task, id, copy.device);
      }
    }
    if (const Bytes peak = peaks(graph, lowering.devices, copy)[id]; peak > lowering.devices.capacity(id)) {
      fail("{} would need {} for its tables and a copy of the dense part, and has {}\n  use the strategy auto, which "
           "makes no copies",
           lowering.devices[id].name, format_bytes(peak), format_bytes(lowering.devices.capacity(id)));
    }
    placement.copies.push_back(std::move(copy.device));
  }
}

}  // namespace

Placement place_sparse_nn(const Lowering& lowering, const StrategyOptions& /*options*/) {
  Placement placement = run_classic(
      lowering, "sparse_nn", [&](const Job& job) { return Packer(job, lowering).run(); }, /*keeps_stages=*/true);
  copy_dense_stages(lowering, placement);
  return placement;
}

}  // namespace cleave
