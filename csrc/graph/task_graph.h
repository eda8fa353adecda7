#pragma once

#include <string>
#include <vector>

#include "support/ids.h"

namespace cleave {

enum class TaskKind : std::uint8_t {
  kCompute,  ///< Runs on a device, and needs its tensors there.
  kHost,     ///< Scalars, shapes and containers: needs no device, and joins whichever stage is near.
  kRegion,   ///< An `If` or a `Loop`.
  kGlue,     ///< Stays in the method, between stages: its entry and exit, and whatever touches the module.
};

/// Where the kernels of an operator exist.
enum class Kernels : std::uint8_t {
  kEverywhere,
  kNotOnCuda,
  kOnlyOnCuda,
};

/// One node of the program. Ids follow program order, so a region's descendants come right after it.
struct Task {
  std::string name{};
  std::string op{};
  std::string overload{};
  std::string module{};  ///< The path of the module that it came from. Empty for the root, and in a frozen model.
  TaskKind kind = TaskKind::kCompute;
  TaskId parent = kNone<TaskId>;
  TaskId end{};                               ///< One past the last descendant.
  std::vector<std::vector<TaskId>> blocks{};  ///< A region's children.
  std::vector<TaskId> after{};                ///< Tasks of the same block that must run first.
  std::vector<TaskId> inputs{};               ///< The tasks in `after` whose results it takes.
  /// Runs where the caller's inputs are: it draws random numbers, or writes to an argument.
  bool on_caller = false;
  bool needs_support = true;  ///< False for a compute task that only stores a tensor, or calls a class written in C++.
  DeviceSet allowed = DeviceSet().set();  ///< By support and pins. Tasks that stay together have the same.
  DeviceSet lacking{};                    ///< The devices that do not support it.
  std::string restriction{};              ///< Why it cannot go just anywhere.
  double frequency = 1;  ///< How often its method runs, relative to the others. It scales all its times.
  /// The steps [first_step, last_step) that a top-level task and its descendants ran.
  std::size_t first_step = 0;
  std::size_t last_step = 0;
  Kernels kernels = Kernels::kEverywhere;

  [[nodiscard]] bool allows(DeviceId device, DeviceId caller) const {
    return on_caller ? device == caller : allowed[index(device)];
  }
};

/// Whether a weight may be offloaded: kept apart from its operators, which then fetch a copy on every call.
enum class Offload : std::uint8_t {
  kIfBest,
  kNever,
  kToHost,  ///< A `device_map` or an earlier plan has put it there.
  kToFile,  ///< The same, for the model's file.
};

/// One storage of the module, however many tensors view it. A placement gives it a home.
struct Weight {
  std::string name{};
  Bytes bytes = 0;
  TaskId first_user = kNone<TaskId>;  ///< None: no task uses it, and it stays where it is.
  bool needs_original = false;        ///< Its first user cannot do with a copy, as when it writes to it.
  bool is_cache = false;              ///< It is no tensor of the module, but one that calls hand from one to the next.
  bool is_mapped = false;             ///< Its bytes are in a file, and can stay there.
  Offload offload = Offload::kIfBest;
  bool is_shard = false;  ///< It is one piece of a weight that was too large.

  [[nodiscard]] bool can_be_offloaded() const {
    return first_user != kNone<TaskId> && !needs_original && !is_cache && offload != Offload::kNever;
  }
};

/// A view that is returned with its base, and a task that may make the base. The view must run on the base's device.
struct ResultView {
  TaskId view;
  TaskId base_maker;
};

/// Tasks that must share a device, because a copy of some storage would not do in its place.
struct KeepTogether {
  std::vector<TaskId> tasks;
  std::string reason;
};

/// A tensor of the example's run: new storage, a view of `base`, a weight, or a second name for `same_as`.
struct Value {
  TaskId maker = kNone<TaskId>;  ///< None for a weight, and for a scalar that the host computes.
  Bytes bytes = 0;               ///< What a copy on another device takes.
  Bytes storage = 0;
  ValueId base = kNone<ValueId>;
  WeightId weight = kNone<WeightId>;
  /// Makes this value a second name for another, which no step makes. A tensor gets one when it is taken out of a list
  /// or was written to since its last transfer, because it is then sent again, and so has copies of its own.
  ValueId same_as = kNone<ValueId>;
  bool retained = false;  ///< The module keeps it for the next call.
  bool lazy =
      false;  ///< It is conjugated or negated by a flag, which its source resolves in a copy before it sends it.
  bool strided = false;  ///< Its elements have gaps or overlap, so CUDA packs them before it copies them.
  /// For inputs with other strides or other data, a view may be a copy instead, and a copy a view, or larger. The plan
  /// has room for both forms.
  Bytes other_storage = 0;
  ValueId other_base = kNone<ValueId>;
  bool is_attribute =
      false;  ///< It names a weight that no call writes to, as read straight from the module or the code.
};

struct Use {
  enum class Kind : std::uint8_t {
    kRead,    ///< Needed on the step's device, so it is copied there unless it already was.
    kHold,    ///< Stays alive where it is.
    kLinger,  ///< Stays alive with its copies: the interpreter frees what a region used only when it ends.
  };
  ValueId value;
  Kind kind;
};

/// One execution of a task. A task in a loop has many; one in a branch may have none.
struct Step {
  TaskId task{};
  std::vector<Use> uses{};
  /// If one is a view of a value that this step reads, it views the copy on the step's device.
  std::vector<ValueId> makes{};
  Bytes workspace = 0;
  double flops = 0;
  bool untaken = false;  ///< In a branch that the example did not take, but other inputs may.
  /// Off the host, a fused group runs its original operators, which need this much more memory, traffic and calls.
  Bytes unfused_workspace = 0;
  Bytes unfused_traffic = 0;
  std::uint32_t unfused_calls = 0;
  /// On the host, a fused layer keeps packed weights from this step on, and does its arithmetic this much quicker.
  Bytes packed = 0;
  float fused_speed = 1;
  Bytes in_arena = 0;        ///< How far a fused group's blocks may extend the host's arena, whose pages stay.
  Bytes cuda_workspace = 0;  ///< What CUDA's kernels need on top of `workspace`.
  Bytes traffic = 0;         ///< If not zero, the bytes that it reads and writes: a lookup touches only some rows.
};

/// A program as strategies see it. Values and steps are empty until an example has sized it.
///
/// For `return relu(linear(x, w))`, with a weight `w` of 64 bytes and tensors of 16:
///
///   task      after     step reads   step makes
///   input     -         -            x (16)
///   linear    input     x, w (64)    y (16)
///   relu      linear    y            z (16)
///   output    relu      z            -
struct TaskGraph {
  IdVector<TaskId, Task> tasks;
  std::vector<TaskId> top_level;  ///< Method after method, each between glue for its entry and its exit.
  IdVector<WeightId, Weight> weights;
  std::vector<KeepTogether> keep_together;
  std::vector<ResultView> result_views;
  IdVector<ValueId, Value> values;
  std::vector<Step> steps;

  /// The memory that fused layers keep on the host between calls, beside their packed weights.
  struct Arena {
    Bytes most = 0;   ///< The arena's size, which bounds the sum of the steps' `in_arena`.
    Bytes fixed = 0;  ///< What the threads' buffers take, once any step uses the arena.
  } arena;

  /// A task and its descendants.
  [[nodiscard]] IdRange<TaskId> subtree(TaskId task) const { return {task, tasks[task].end}; }

  [[nodiscard]] TaskId top_of(TaskId task) const {
    while (tasks[task].parent != kNone<TaskId>) {
      task = tasks[task].parent;
    }
    return task;
  }

  /// The value that owns the storage of `value`, through any views and second names.
  [[nodiscard]] ValueId owner_of(ValueId value) const {
    while (values[value].base != kNone<ValueId> || values[value].same_as != kNone<ValueId>) {
      value = values[value].base == kNone<ValueId> ? values[value].same_as : values[value].base;
    }
    return value;
  }
};

}  // namespace cleave
