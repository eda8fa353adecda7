// The choosers bring a model within some room by an estimate, and only a plan shows if that is enough. So the search
// offers them less and less room until a plan fits, and then gives back as much as it can.

#include "shard/search.h"

#include <algorithm>
#include <array>
#include <list>

#include <numeric>
#include "partition/stream/stream.h"
#include "plan/modules.h"
#include "plan/resolve.h"
#include "planner/resolve.h"
#include "shard/choose.h"
#include "shard/planned.h"
#include "shard/rule.h"
#include "support/text.h"

namespace cleave::shard {
namespace {

constexpr std::size_t kMostTasksToCut = 50'000;
constexpr std::array kShares{1.0, 0.9, 0.78, 0.64, 0.5, 0.36, 0.24, 0.14, 0.07};
constexpr std::size_t kSharesForSpeed = 3;
/// An estimate may also be too high.
constexpr double kLargestShare = 1.3;
constexpr int kBisections = 4;
/// Costs are estimates, and cuts change low bits, so they must promise more than a little.
constexpr double kWorthCutting = 0.95;

/// The shares of the room that are offered for a shard with its operator, and for activations.
using Shares = std::array<double, 2>;

std::int64_t pieces_in(const Plan::Cuts& cuts) {
  std::int64_t pieces = std::ssize(cuts.decomposed);
  for (const Plan::Sharding& each : cuts.shards) {
    pieces += each.pieces;
  }
  for (const Plan::Chunking& each : cuts.chunks) {
    pieces += each.pieces;
  }
  return pieces;
}

bool may_cut(const PlanRequest& request) {
  const PlanOptions& keys = request.options.keys;
  return shard_mode_of(keys) != ShardMode::kOff && request.devices.memory_model() == MemoryModel::kPeak &&
         (keys.strategy == "auto" || keys.strategy == "single" || keys.strategy == "capability") &&
         request.model.graph.tasks.size() <= kMostTasksToCut;
}

/// The room on the largest of some devices. With no place for weights but these, all must also hold those.
Room room_on(const PlanRequest& request, const DeviceSet& targets) {
  const auto& [model, devices, options] = request;
  Room room{.devices = targets};
  double spare = 0;
  for (const DeviceId id : devices.offered()) {
    const Bytes capacity = devices.capacity(id);
    spare += static_cast<double>(capacity);
    if (targets[index(id)]) {
      room.total = std::max(room.total, std::min(capacity, kUnlimited / 4));
    }
  }
  const bool can_offload =
      objection_to_offloading(devices, options.keys).empty() && options.overflow != Overflow::kCompute;
  for (const Weight& weight : model.graph.weights) {
    const bool can_stay_in_file = can_offload && weight.is_mapped && weight.can_be_offloaded();
    spare -= weight.first_user == kNone<TaskId> || can_stay_in_file ? 0 : static_cast<double>(weight.bytes);
    room.streams |= can_stay_in_file;
  }
  room.streams |= can_offload && !targets[index(devices.host())];
  room.activations = static_cast<Bytes>(std::min(spare, static_cast<double>(room.total)));
  return room;
}

class Search {
 public:
  Search(const Subject& subject, const DeviceSet& targets)
      : subject_(subject),
        room_(room_on(subject.request, targets)),
        may_shard_(subject.may_shard && !subject.analysis.options.weights_stay &&
                   subject.request.options.keys.device_map.empty()) {}

  [[nodiscard]] bool has_room() const { return room_.activations > 0; }

  Plan::Cuts choose(const Shares& shares) {
    const auto scaled = [&](double share) {
      Room room = room_;
      room.total = static_cast<Bytes>(static_cast<double>(room.total) * share);
      room.activations = static_cast<Bytes>(static_cast<double>(room.activations) * share);
      return room;
    };
    Plan::Cuts cuts;
    cuts.decomposed = choose_decompositions(subject_.analysis, subject_.request, scaled(shares[1]));
    if (const Stage* stage = may_shard_ ? stage_for(cuts) : nullptr) {
      cuts.shards = shards_for(*stage, shards_needed(stage->analysis(), stage->request(), scaled(shares[0])));
    }
    Room room = scaled(shares[1]);
    room.total = std::max(room.total, room_.total);  // A shard's room is settled, and is no reason for a chunk.
    if (Stage* stage = stage_for(cuts); stage != nullptr && needs_chunks(stage->analysis(), stage->request(), room)) {
      if (stage->values.empty()) {
        stage->values = example_values(stage->analysis(), subject_.examples.largest);
      }
      cuts.chunks = choose_chunks(stage->analysis(), stage->request(), stage->values, room);
    }
    return cuts;
  }

  /// Gives each device a shard of the weights whose operators take much of the time.
  Plan::Cuts share_out() {
    constexpr double kMuch = 1.0 / 8;
    const auto& [model, devices, options] = subject_.request;
    const IdVector<TaskId, Seconds> times = task_times(model.graph, devices, options.model.costs, DeviceId{});
    const Seconds total = std::reduce(times.begin(), times.end());
    IdVector<WeightId, std::int64_t> pieces(model.graph.weights.size(), 1);
    for (const Step& step : model.graph.steps) {
      for (const Use& use : step.uses) {
        const WeightId id = model.graph.values[model.graph.owner_of(use.value)].weight;
        if (may_shard_ && id != kNone<WeightId> && room_.is_for(model.graph.tasks[step.task]) &&
            times[step.task] > kMuch * total) {
          pieces[id] = static_cast<std::int64_t>(room_.devices.count());
        }
      }
    }
    return {.shards = shards_for(*stage_for({}), pieces)};
  }

  /// Null if the model does not fit with these cuts.
  const Plan* plan_with(const Plan::Cuts& cuts) {
    Stage* const stage = cuts.empty() ? nullptr : stage_for(cuts);
    if (stage == nullptr) {
      return nullptr;
    }
    if (!std::exchange(stage->is_planned, true) && too_large(stage->request()) == kNone<TaskId>) {
      try {
        stage->plan = plan(stage->request());
      } catch (const NoPlacement&) {  // NOLINT(bugprone-empty-catch): the caller reports the uncut model's refusal.
      }
    }
    return stage->plan ? &*stage->plan : nullptr;
  }

  /// Looks for larger shares with fewer pieces that still fit, first for the weights and then for the activations.
  Plan::Cuts relax(Plan::Cuts best, Shares shares) {
    for (double& share : shares) {
      double fits = share;
      double fails = kLargestShare;
      for (int step = 0; step <= kBisections; ++step) {
        share = step == 0 ? fails : (fits + fails) / 2;
        const Plan::Cuts cuts = choose(shares);
        if (cuts == best || pieces_in(cuts) >= pieces_in(best)) {
          fits = cuts == best ? share : fits;
          fails = cuts == best ? fails : share;
        } else if (plan_with(cuts) != nullptr) {
          best = cuts;
          fits = share;
        } else {
          fails = share;
        }
        if (fits == fails) {
          break;
        }
      }
      share = fits;
    }
    return best;
  }

  /// An operator that, with these cuts, fits no device even alone, if the table has no rule for it.
  std::string missing_rule(const Plan::Cuts& cuts) {
    const Stage* const stage = stage_for(cuts);
    const TaskId id = stage == nullptr ? kNone<TaskId> : too_large(stage->request());
    if (id == kNone<TaskId> || has_entry(stage->analysis().nodes[id]) ||
        is_added_by_a_cut(stage->analysis().graph.tasks[id].name)) {
      return "";
    }
    const Task& task = stage->analysis().graph.tasks[id];
    return fmt::format("no rule cuts {} into shards or chunks, which {} would need", task.op, task.name);
  }

  const PlanRequest& request_with(const Plan::Cuts& cuts) { return stage_for(cuts)->request(); }

  CutPlan take(const Plan::Cuts& cuts) {
    Stage& stage = *stage_for(cuts);
    Plan found = *plan_with(cuts);
    return {std::move(found), std::move(stage.own->analysis), std::move(stage.own->request)};
  }

  std::vector<std::string> obstacles;  ///< Of the first choice that had any.

 private:
  /// The model with some cuts.
  struct Stage {
    struct Own {
      Analysis analysis;
      PlanRequest request;
    };
    Plan::Cuts cuts;
    const Subject* subject = nullptr;  ///< If there are no cuts.
    std::unique_ptr<Own> own{};        ///< Null too if the cuts cannot be made.
    ExampleValues values{};
    bool is_planned = false;
    std::optional<Plan> plan{};

    [[nodiscard]] const Analysis& analysis() const { return subject != nullptr ? subject->analysis : own->analysis; }
    [[nodiscard]] const PlanRequest& request() const { return subject != nullptr ? subject->request : own->request; }
  };

  std::vector<Plan::Sharding> shards_for(const Stage& stage, const IdVector<WeightId, std::int64_t>& pieces) {
    const bool may_split_sums = shard_mode_of(subject_.request.options.keys) == ShardMode::kAny;
    ChosenShards chosen = choose_shards(stage.analysis(), stage.request().model.graph, pieces, may_split_sums);
    if (obstacles.empty()) {
      obstacles = std::move(chosen.obstacles);
    }
    return std::move(chosen.shards);
  }

  Stage* stage_for(const Plan::Cuts& cuts) {
    auto found = std::ranges::find(stages_, cuts, &Stage::cuts);
    if (found == stages_.end()) {
      found = stages_.insert(stages_.end(), {cuts, cuts.empty() ? &subject_ : nullptr});
      found->own = cuts.empty() ? nullptr : make_stage(cuts);
    }
    return found->subject != nullptr || found->own ? &*found : nullptr;
  }

  std::unique_ptr<Stage::Own> make_stage(const Plan::Cuts& cuts) {
    Plan::Cuts earlier = cuts;
    if (!earlier.chunks.empty()) {
      earlier.chunks.clear();
    } else if (!earlier.shards.empty()) {
      earlier.shards.clear();
    } else {
      earlier.decomposed.clear();
    }
    const Stage* const before = stage_for(earlier);
    if (before == nullptr) {
      return nullptr;
    }
    const Model& original = subject_.request.model;
    Analysis analysis = subject_.analyse();
    try {
      Origins origins = cut_as_planned(analysis, cuts, original.sizing.method == "example_run");
      Model model = size_cut(analysis, cuts, original, subject_.examples);
      if (subject_.adjust) {
        subject_.adjust(analysis, model);
      }
      PlanRequest request = resolve_pieces(before->request(), {std::move(model), std::move(origins)});
      request.options.is_trial = true;
      return std::make_unique<Stage::Own>(std::move(analysis), std::move(request));
    } catch (const Error& error) {  // The pieces may break a constraint. A plan without them is as good as before.
      const std::string_view cause = error.what();
      obstacles = {fmt::format("cuts were tried, but {}", cause.substr(0, cause.find('\n')))};
      return nullptr;
    }
  }

  /// An operator that must run on the devices in question, and fits none even alone.
  [[nodiscard]] TaskId too_large(const PlanRequest& request) const {
    const TaskGraph& graph = request.model.graph;
    const bool host_computes = request.options.overflow != Overflow::kStream;
    const IdVector<TaskId, TaskMemory> needs = memory_alone(graph);
    for (const TaskId id : graph.tasks.ids()) {
      const auto has_room = [&](DeviceId device) {
        return (host_computes || room_.devices[index(device)]) && needs[id].total() <= request.devices.capacity(device);
      };
      if (room_.is_for(graph.tasks[id]) && std::ranges::none_of(request.devices.offered(), has_room)) {
        return id;
      }
    }
    return kNone<TaskId>;
  }

  const Subject& subject_;
  Room room_;
  bool may_shard_;
  std::list<Stage> stages_;
};

/// The listed devices, without the host if there are others.
DeviceSet accelerators(const Devices& devices) {
  DeviceSet set = devices.offered_set();
  if (devices.host() != kNone<DeviceId> && set.count() > 1) {
    set.reset(index(devices.host()));
  }
  return set;
}

DeviceSet quickest(const Devices& devices) {
  DeviceSet set = accelerators(devices);
  double most = 0;
  for (const DeviceId id : devices.offered()) {
    most = std::max(most, set[index(id)] ? rates_of(devices[id]).flops : 0);
  }
  for (const DeviceId id : devices.offered()) {
    set[index(id)] = set[index(id)] && rates_of(devices[id]).flops == most;
  }
  return set;
}

/// Whether a plan has an operator elsewhere that one of these devices may run.
bool falls_back(const PlanRequest& request, const Plan& plan, const DeviceSet& targets) {
  const Room room{.devices = targets};
  const Located located = locate(plan);
  std::unordered_set<std::string_view> elsewhere;
  for (const Leaf& leaf : located.leaves) {
    if (!targets[device_of(plan, leaf.label)]) {
      elsewhere.insert(leaf.name());
    }
  }
  return std::ranges::any_of(request.model.graph.tasks,
                             [&](const Task& task) { return room.is_for(task) && elsewhere.contains(task.name); });
}

}  // namespace

CutPlan cut_to_fit(const Subject& subject, const NoPlacement& refusal) {
  if (!may_cut(subject.request)) {
    throw refusal;
  }
  Search search(subject, accelerators(subject.request.devices));
  std::string why_not;
  for (std::size_t at = 0; at < kShares.size() && search.has_room(); ++at) {
    const Shares shares{kShares[at], kShares[at]};
    const Plan::Cuts cuts = search.choose(shares);
    if (search.plan_with(cuts) != nullptr) {
      return search.take(search.relax(cuts, shares));
    }
    if (std::string missing = search.missing_rule(cuts); !missing.empty()) {
      why_not = std::move(missing);
      break;
    }
    if (at == 0 && !search.obstacles.empty()) {
      why_not = search.obstacles.front();
    } else if (why_not.empty() && !cuts.empty()) {
      why_not = "no shards or chunks were found that make it fit";
    }
  }
  std::string message = refusal.what();
  if (!why_not.empty()) {
    message.insert(std::min(message.find('\n'), message.size()), "\n  " + why_not);
  }
  throw NoPlacement(message);
}

std::optional<CutPlan> cut_to_speed_up(const Subject& subject, const Plan& whole) {
  const PlanRequest& request = subject.request;
  if (!may_cut(request)) {
    return std::nullopt;
  }
  const DeviceSet targets = quickest(request.devices);
  Search search(subject, targets);
  Plan::Cuts best;
  Seconds to_beat = kWorthCutting * whole.objective.value;
  const auto consider = [&](const Plan::Cuts& cuts) {
    if (const Plan* plan = search.plan_with(cuts); plan != nullptr && plan->objective.value < to_beat) {
      to_beat = kWorthCutting * plan->objective.value;
      best = cuts;
    }
  };
  if (search.has_room() && falls_back(request, whole, targets)) {
    for (const double share : std::span(kShares).first(kSharesForSpeed)) {
      const Plan::Cuts cuts = search.choose({share, share});
      if (cuts.empty()) {  // Every operator fits, and is elsewhere for another reason.
        break;
      }
      consider(cuts);
      if (const Plan* plan = search.plan_with(cuts);
          plan != nullptr && !falls_back(search.request_with(cuts), *plan, targets)) {
        break;
      }
    }
  }
  if (shard_mode_of(request.options.keys) == ShardMode::kAny && targets.count() > 1) {
    consider(search.share_out());
  }
  return best.empty() ? std::nullopt : std::optional(search.take(best));
}

}  // namespace cleave::shard
