#pragma once

#include <map>
#include <vector>

#include "graph/placement.h"
#include "support/rows.h"

namespace cleave {

/// One copy of a value to another device.
struct Transfer {
  ValueId value;
  DeviceId from;
  TaskId to;
};

/// Simulates each device's memory while top-level tasks run in a given order. `roll_back` undoes runs since a `mark`.
///
/// A value lives until its last use, and a copy of it from the first read on that device until the last read on
/// any. No lifetime depends on where later tasks go, so a strategy can ask what fits as it goes along.
class MemoryTracker {
 public:
  struct Options {
    bool workspace = true;
    bool untaken = true;
    bool lockstep = false;  ///< The requests of a pipeline go through each operator together, to share its fetches.
  };

  struct Totals {
    Bytes weights = 0;
    Bytes retained = 0;  ///< What the previous call left in the module.
    Bytes live = 0;
    Bytes most_live = 0;
    Bytes waiting = 0;  ///< The most that was live at a moment when execution moved to another device.
    Bytes queued = 0;   ///< `waiting` times the number of other requests in flight.
    Bytes sent_early = 0;
    Bytes fetched = 0;   ///< The part of `live` that is copies of offloaded weights.
    Bytes in_arena = 0;  ///< The part of `retained` that is the arena of fused groups.
    bool has_segments = false;

    [[nodiscard]] Bytes changing() const { return retained + most_live + queued; }
    /// The room that segments lose beyond each block's share. In a pipeline, the weights, the device's own stages and
    /// the stages that send to it early each have a stream of their own.
    [[nodiscard]] Bytes fragments() const {
      return has_segments ? cuda::last_segments(weights) + cuda::last_segments(changing()) +
                                cuda::last_segments(sent_early) + cuda::fragments(changing())
                          : 0;
    }
    [[nodiscard]] Bytes peak() const { return weights + changing() + fragments(); }
  };

  struct Mark {
    IdVector<DeviceId, Totals> totals;
    std::size_t buffers;
    std::size_t changes;
    std::size_t transfers;
    DeviceId working;
  };

  MemoryTracker(const TaskGraph& graph, const Devices& devices, const std::vector<TaskId>& order, Options options);

  /// Counts a weight on its home. Until then, it counts as being on the device of whichever task reads it.
  void place_weight(WeightId weight, DeviceId home);
  void place_weights(const Placement& placement);

  /// Runs the next task of the order. It and its descendants must be labelled.
  void run(TaskId task, const Labels& labels);
  /// Runs just the next step of the order, given by its index.
  void run_one(std::size_t step, const Labels& labels);

  /// Makes the copy that `reader` will need of a value now, ahead of that step, if the value exists yet.
  void send_early(ValueId value, const Step& reader, DeviceId device);

  [[nodiscard]] const Totals& totals(DeviceId device) const { return totals_[device]; }
  [[nodiscard]] const std::vector<Transfer>& transfers() const { return transfers_; }
  /// Restarts `most_live`, so that it covers only the tasks that run from now on.
  void reset_most_live(DeviceId device) { totals_[device].most_live = 0; }

  [[nodiscard]] Mark mark() const;
  void roll_back(const Mark& mark);

 private:
  using BufferId = std::int32_t;
  static constexpr BufferId kNoBuffer = -1;
  static constexpr auto kFile = static_cast<DeviceId>(kMostDevices + 1);  ///< The device of a weight in a file.

  struct Buffer {
    DeviceId device;
    Bytes bytes;
    std::int32_t references;
    BufferId next_copy;
    BufferId also_holds = kNoBuffer;  ///< For a value that may be a copy or a view: the buffer that it may view.
    bool is_fetched = false;          ///< It is an offloaded weight, or a copy of one.
  };

  struct Change {
    enum class Kind : std::uint8_t { kRetain, kRelease, kCopies } kind;
    std::uint32_t target;
    BufferId old;
  };

  void run_step(const Step& step, DeviceId device);
  void hand_over(DeviceId device);
  void extend_arena(Totals& totals, Bytes bytes) const;
  void need_workspace(DeviceId device, Bytes bytes);
  void make(ValueId id, const Step& step, DeviceId device);
  void read(ValueId value, const Step& step, DeviceId device);
  void schedule_fetches(const Placement& placement);
  void fetch_for(const Step& reader, const Labels& labels);
  void release_copies(ValueId value);
  [[nodiscard]] ValueId root(ValueId value) const;
  [[nodiscard]] BufferId home_of(ValueId value) const;
  [[nodiscard]] BufferId local(ValueId value, DeviceId device) const;
  BufferId allocate(DeviceId device, Bytes bytes, BufferId next_copy);
  void retain(BufferId buffer);
  void release(BufferId buffer);
  void set_copies(ValueId value, BufferId first);

  const TaskGraph& graph_;
  const Devices& devices_;
  Options options_;
  Rows<std::size_t, ValueId> last_uses_;             ///< For each step, the values that end with it.
  Rows<std::size_t, ValueId> last_reads_;            ///< For each step, the values whose copies end with it.
  std::multimap<std::size_t, std::size_t> fetches_;  ///< For a step, the later steps whose fetches start before it.
  DeviceId file_reader_ = kNone<DeviceId>;           ///< The host, if it has weights in a file.
  bool refetch_ = false;

  IdVector<DeviceId, Totals> totals_;
  std::vector<Buffer> buffers_;  ///< One for each weight, then one for host scalars, then the rest.
  IdVector<ValueId, BufferId> home_;
  IdVector<ValueId, BufferId> copies_;
  std::vector<Change> changes_;
  std::vector<Transfer> transfers_;
  DeviceId working_ = kNone<DeviceId>;
};

/// The memory and the transfers that a placement needs.
struct ExactMemory {
  MemoryUses memory;
  std::vector<Transfer> transfers;  ///< Only those on the branches that the example took.
};

/// Uses the devices' memory model. A device holds the weights of all its stages and copies, and runs one call at once.
ExactMemory exact_memory(const TaskGraph& graph, const Devices& devices, const Placement& placement);

/// The transfers of `graph`, with each device's memory for the example that fills it most. `others` are the same tasks,
/// sized on the other examples.
ExactMemory worst_memory(const TaskGraph& graph, const std::vector<TaskGraph>& others, const Devices& devices,
                         const Placement& placement);

/// The peaks of `exact_memory` alone, for a placement without copies.
IdVector<DeviceId, Bytes> peaks(const TaskGraph& graph, const Devices& devices, const Placement& placement);

/// The memory of a task that is alone on a device. For a region: all its weights, and its largest step.
struct TaskMemory {
  Bytes weights = 0;
  Bytes inputs = 0;
  Bytes outputs = 0;
  Bytes workspace = 0;
  [[nodiscard]] Bytes activations() const { return inputs + outputs + workspace; }
  [[nodiscard]] Bytes total() const { return weights + activations(); }
};

/// The memory of each task alone. No placement can put all of the task on a device that has less.
IdVector<TaskId, TaskMemory> memory_alone(const TaskGraph& graph);

}  // namespace cleave
