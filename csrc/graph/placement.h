#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "graph/devices.h"
#include "graph/task_graph.h"

namespace cleave {

/// Each task's device.
using Labels = IdVector<TaskId, DeviceId>;

/// The device that keeps each weight between calls. A task elsewhere gets a copy on every call. None for a weight that
/// no task uses, which stays where it is.
using Homes = IdVector<WeightId, DeviceId>;

/// Why a strategy put a task where it did, beyond the task's own restriction.
enum class Reason : std::uint8_t { kFirstChoice, kNoRoom, kSmallGroup, kBookend, kQuicker, kStrategy };

/// A top-level task whose results go to a device as soon as they are made.
using EarlySend = std::pair<TaskId, DeviceId>;

/// Weights that are kept apart from their operators.
using Offloaded = std::set<WeightId>;

/// The copies of offloaded weights that one operator is the first to read. Bytes and times add up over a loop's trips.
struct Fetch {
  TaskId start{};  ///< They start just before this task, which is the reader or an earlier operator of its block.
  Bytes bytes = 0;
  Seconds time = 0;  ///< On the link.
  Seconds wait = 0;  ///< How long the reader is held up.
};

/// The host memory through which one device's fetches pass, in two halves.
inline constexpr Bytes kStagingBytes = Bytes{16} << 20;

/// What a strategy returns.
struct Placement {
  Labels device;              ///< Only the labels of compute tasks mean anything.
  std::vector<TaskId> order;  ///< The top-level tasks, as they run. Inside a region, program order holds.
  Homes home;
  IdVector<TaskId, Reason> reason{};  ///< May be empty, for kFirstChoice throughout.
  /// May be empty. A stage ends where this changes, even if the device does not.
  IdVector<TaskId, std::uint32_t> partition{};
  /// Replicas: each is another set of labels that runs the same stages, some of them on other devices.
  std::vector<Labels> copies{};
  std::set<EarlySend> early{};  ///< All other tensors are sent when they are first needed. Strategies leave it empty.
  Offloaded offloaded{};        ///< The weights whose homes do not follow their first users.
  Offloaded in_file{};          ///< Those that stay in the model's file. They have the host as their home.
  std::map<TaskId, Fetch> fetches{};  ///< By reader.
  /// Each operator fetches a weight anew, also in each trip of a loop. Otherwise a copy serves until its last reader.
  bool refetch = false;
};

/// Puts each weight on the device of its first user, as every strategy does.
Homes homes_with_first_users(const TaskGraph& graph, const Labels& labels);

/// Each weight's name. Those that share one, as the tensors of a list do, get an index: "layers[0]". Weights that are
/// written to take no part, as only a sized graph has the packed ones among them.
IdVector<WeightId, std::string> weight_names(const TaskGraph& graph);

/// A placement whose homes are those of `homes_with_first_users`.
Placement make_placement(const TaskGraph& graph, Labels labels, std::vector<TaskId> order);

/// The placement that runs one of `placement.copies`. A weight that lives with its first user goes along with it.
Placement relabelled(const TaskGraph& graph, const Placement& placement, Labels labels);

/// Tasks of one block that run in a row on one device, and become one function.
struct Stage {
  std::string name;
  DeviceId device{};
  std::vector<TaskId> tasks;
};

/// A device's memory at its fullest.
struct MemoryUse {
  Bytes weights = 0;
  Bytes workspace = 0;
  Bytes branches = 0;
  Bytes peak = 0;      ///< All of the above, the activations, and the requests that wait.
  Bytes waiting = 0;   ///< The most that one request holds while it waits between two stages.
  Bytes segments = 0;  ///< The part of the peak that is unused room in the allocator's segments.
};

using MemoryUses = IdVector<DeviceId, MemoryUse>;

bool within_memory(const Devices& devices, const MemoryUses& memory);

/// The one device of a task and its descendants. kNone if none computes; nullopt if they span devices or include glue.
std::optional<DeviceId> sole_device(const TaskGraph& graph, const Labels& labels, TaskId root);

/// Labels a task and its descendants with `device`. Those that cannot go there get the first device that they can.
void assign(const TaskGraph& graph, const Devices& devices, TaskId task, DeviceId device, Labels& labels);

/// Cuts a placement into stages, in the order in which they appear in the program. A region joins a stage whole
/// when all of it is on one device; otherwise it stays in the method, with stages inside its blocks.
std::vector<Stage> cut_into_stages(const TaskGraph& graph, const Placement& placement,
                                   std::string_view prefix = "stage_");

/// The inverse of `cut_into_stages`. Tasks in no stage run as early as their dependencies allow.
Placement placement_of(const TaskGraph& graph, const std::vector<Stage>& stages);

/// Throws unless the stages can run as they stand: each compute task is in exactly one, after all that it depends on
/// and beside all that it must stay with, each weight has a home that its users can work with, and no device is over
/// its memory. `memory` is empty for a graph that is not sized.
void verify(const TaskGraph& graph, const Devices& devices, const Placement& placement,
            const std::vector<Stage>& stages, const MemoryUses& memory);

}  // namespace cleave
