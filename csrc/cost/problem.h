#pragma once

#include <limits>
#include <optional>
#include <utility>
#include <vector>

#include "graph/devices.h"
#include "support/rows.h"

namespace cleave {

enum class NodeId : std::uint32_t {};
enum class TensorId : std::uint32_t {};
enum class GroupId : std::uint32_t {};
enum class StageId : std::uint32_t {};

inline constexpr Seconds kForever = std::numeric_limits<Seconds>::infinity();

/// Whether `a` is less than `b` by more than the rounding of long sums.
inline bool is_better(Seconds a, Seconds b) {
  return a < b * (1 - 1e-10);
}

enum class Objective : std::uint8_t {
  kLatency,     ///< When the last stage of one request ends.
  kThroughput,  ///< The time that the busiest device spends on a request.
};

enum class TimeModel : std::uint8_t {
  kStages,    ///< A device runs one node at a time.
  kDataflow,  ///< torch.fx's: a stage takes as long as its longest path, and stages never wait for a device.
};

/// What a device pays to receive a tensor.
struct LinkCost {
  Seconds latency = 0;
  Seconds per_byte = 0;
  [[nodiscard]] Seconds time(double bytes, double tensors = 1) const {
    return (latency * tensors) + (per_byte * bytes);
  }
  bool operator==(const LinkCost&) const = default;
};

/// Memory of a node. On a device, `size` adds up and only the largest `working` counts.
struct Load {
  Bytes size = 0;
  Bytes working = 0;

  [[nodiscard]] Bytes total() const { return size + working; }
  void add(const Load& other) {
    size += other.size;
    working = std::max(working, other.working);
  }
};

using DeviceBytes = IdVector<DeviceId, Bytes>;
using NodeLabels = IdVector<NodeId, DeviceId>;

/// The placement problem as plain numbers: all that the search and the bounds see. Node ids are in topological order.
struct Problem {
  struct Processor {
    Bytes capacity = kUnlimited;
    std::size_t column = 0;     ///< Its index in `times`. Devices with equal times share a column.
    bool blocking = false;      ///< No later stage starts, anywhere, before its stage ends.
    bool one_stage = false;     ///< It runs no second stage.
    Seconds send_per_byte = 0;  ///< Paid once for each tensor that leaves it.
    bool operator==(const Processor&) const = default;
  };

  struct Node {
    Load load{};   ///< Estimated memory, which guides the search.
    Load least{};  ///< Memory that it needs under any placement, for the lower bounds.
    DeviceSet allowed{};
    GroupId group = kNone<GroupId>;  ///< Nodes of a group share a device.
  };

  /// A tensor, or all those that one node makes for the same readers over the trips of a loop. A reader that comes
  /// before the maker takes it in the next trip. A loop's nodes form a chain, which follows all that any of them needs.
  struct Tensor {
    NodeId maker = kNone<NodeId>;  ///< None: it is on the caller's device from the start.
    double bytes = 0;              ///< Over all trips.
    Bytes held_per_reader = 0;     ///< Memory that each reader takes, if it is on another device than the maker.
    Bytes held_per_device = 0;     ///< Memory that each device with such a reader takes once.
    double count = 1;              ///< How many transfers it takes.
    Bytes weight_copy = 0;         ///< For a weight or a view of one: what a copy takes while another device reads it.

    [[nodiscard]] Seconds time(const LinkCost& link_cost) const { return link_cost.time(bytes, count); }
  };

  Objective objective = Objective::kLatency;
  TimeModel time_model = TimeModel::kStages;
  DeviceId caller{};
  IdVector<DeviceId, Processor> devices;
  std::vector<LinkCost> link_costs;  ///< By sender, then by receiver.

  IdVector<NodeId, Node> nodes;
  std::vector<IdVector<NodeId, Seconds>> times;
  IdVector<TensorId, Tensor> tensors;
  Rows<TensorId, NodeId> readers;

  // Derived by `connect`. `before` and `after` are each node's direct predecessors and successors.
  Rows<NodeId, NodeId> before;
  Rows<NodeId, NodeId> after;
  Rows<NodeId, TensorId> touched;  ///< What a node makes or reads.
  Rows<GroupId, NodeId> groups;

  /// Completes the problem. The second of each pair in `order` comes after the first.
  void connect(const std::vector<std::pair<NodeId, NodeId>>& order = {});

  [[nodiscard]] Seconds time(NodeId node, DeviceId device) const { return times[devices[device].column][node]; }
  [[nodiscard]] bool allows(NodeId node, DeviceId device) const { return nodes[node].allowed[index(device)]; }
  [[nodiscard]] const LinkCost& link_cost(DeviceId from, DeviceId to) const {
    return link_costs[(index(from) * devices.size()) + index(to)];
  }
  [[nodiscard]] DeviceBytes capacities() const;
  /// Whether latency is the plain sum of all times, because stages never overlap.
  [[nodiscard]] bool is_serial() const;
  /// Whether any device is held to one stage.
  [[nodiscard]] bool limits_stages() const;
  /// The allowed device on which a node is quickest.
  [[nodiscard]] DeviceId fastest(NodeId node) const;
  /// The lowest latency and the lowest cost per byte among the links into `to`.
  [[nodiscard]] LinkCost cheapest_link(DeviceId to) const;
};

/// The same problem, with stages that never overlap.
Problem without_overlap(Problem problem);

/// Each node's stage and each stage's device. Stages are numbered in running order, so no edge leads to a lower one.
struct Solution {
  IdVector<NodeId, StageId> stage;
  IdVector<StageId, DeviceId> device;

  [[nodiscard]] DeviceId device_of(NodeId node) const { return device[stage[node]]; }
  [[nodiscard]] NodeLabels labels() const;
  bool operator==(const Solution&) const = default;
};

/// Classes ("kinds") of interchangeable devices, given each one's `room`. Devices that no node may use are left out.
using DeviceKinds = std::vector<std::vector<DeviceId>>;
DeviceKinds device_kinds(const Problem& problem, const DeviceBytes& room);

}  // namespace cleave
