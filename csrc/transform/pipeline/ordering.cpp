#include <algorithm>
#include <ranges>

#include "support/fail.h"
#include "transform/pipeline/execution_plan.h"
#include "transform/pipeline/mod_ref.h"

namespace cleave {
namespace {

class WriteCarrier {
 public:
  WriteCarrier(ExecutionPlan& execution, const ModRefSummary& mod_ref) : execution_(execution), mod_ref_(mod_ref) {}

  void run() {
    for (std::size_t number = 1; number < execution_.segments.size(); ++number) {
      const ExecutionPlan::Segment& segment = execution_.segments[number];
      for (std::size_t i = 0; i < segment.inputs.size(); ++i) {
        if (!segment.only_looks_at(i) && is_foreign(segment.inputs[i], segment.rank)) {
          arrivals_.emplace(segment.inputs[i], segment.rank);
        }
      }
      for (const auto& [set, changed] : mod_ref_.segments[number].changed) {
        carry(number, set, changed);
      }
    }
    for (const auto& [set, writer] : writers_) {
      check_lasting(set, writer);
    }
  }

 private:
  using Values = std::set<const jit::Value*>;

  [[noreturn]] void refuse(std::size_t number) const {
    const std::string& stage = execution_.segments[number].stage;
    fail(
        "{} writes in place to a tensor or a list that another rank uses too, and ranks hold copies\n  keep those "
        "operators on one rank, with keep_together or pin",
        stage.empty() ? "the method" : stage);
  }

  [[nodiscard]] bool is_foreign(std::size_t slot, std::int64_t rank) const {
    return !execution_.slots[slot].fixed && execution_.segments[execution_.slots[slot].maker].rank != rank;
  }

  /// The slots that hold one of `values`, are made before segment `first`, and are read by it or by a later segment.
  [[nodiscard]] std::set<std::size_t> live_at(std::size_t first, const Values& values) const {
    std::set<std::size_t> live;
    for (const ExecutionPlan::Segment& segment : execution_.segments | std::views::drop(first)) {
      for (std::size_t i = 0; i < segment.inputs.size(); ++i) {
        const ExecutionPlan::Slot& slot = execution_.slots[segment.inputs[i]];
        if (values.contains(slot.value) && slot.maker < first && !segment.only_looks_at(i)) {
          live.insert(segment.inputs[i]);
        }
      }
    }
    return live;
  }

  void carry(std::size_t number, AliasSetId set, const Values& changed) {
    const std::int64_t rank = execution_.segments[number].rank;
    const std::set<std::size_t> live = live_at(number, changed);
    const auto matters = [&](const auto& arrival) {
      return arrival.second == rank && changed.contains(execution_.slots[arrival.first].value);
    };
    // A transfer copies, so two aliases that crossed ranks no longer see each other's writes. One alone is safe.
    const auto came = std::ranges::count_if(arrivals_, matters);
    const auto left = std::ranges::count_if(arrivals_, [&](const auto& arrival) {
      return changed.contains(execution_.slots[arrival.first].value) && !is_foreign(arrival.first, rank);
    });
    const bool may_be_apart = came > 1 || (came == 1 && left > 0) ||
                              std::ranges::any_of(live, [&](std::size_t slot) { return is_foreign(slot, rank); });
    // The caller and the next request see only the original, so a write to a copy from another rank would be lost.
    bool is_lost = false;
    if (mod_ref_.lasting.contains(set)) {
      writers_.try_emplace(set, number);
      is_lost = came > 0 || execution_.segments[writers_.at(set)].rank != rank;
    }
    if ((live.size() > 1 && may_be_apart) || is_lost) {
      refuse(number);
    }
    for (const std::size_t slot : live) {
      hand_on(number, slot);
    }
  }

  void hand_on(std::size_t number, std::size_t slot) {
    const std::size_t renamed = execution_.slots.size();
    bool is_read_later = false;
    for (ExecutionPlan::Segment& later : execution_.segments | std::views::drop(number + 1)) {
      is_read_later = is_read_later || std::ranges::count(later.inputs, slot) > 0;
      std::ranges::replace(later.inputs, slot, renamed);
    }
    if (!is_read_later) {
      return;
    }
    ExecutionPlan::Segment& segment = execution_.segments[number];
    const std::size_t place = std::ranges::find(segment.inputs, slot) - segment.inputs.begin();
    if (place == segment.inputs.size()) {
      segment.inputs.push_back(slot);
      segment.graph->addInput()->setType(c10::unshapedType(execution_.slots[slot].value->type()));
    }
    segment.graph->registerOutput(segment.graph->inputs()[place]);
    segment.outputs.push_back(renamed);
    execution_.slots.push_back({execution_.slots[slot].value, number});
  }

  /// Refuses a write to module state that another rank uses too, and a write to an argument on any rank but 0.
  void check_lasting(AliasSetId set, std::size_t writer) const {
    const std::int64_t rank = execution_.segments[writer].rank;
    for (const ExecutionPlan::Segment& segment : execution_.segments) {
      for (std::size_t i = 0; i < segment.inputs.size(); ++i) {
        const ExecutionPlan::Slot& slot = execution_.slots[segment.inputs[i]];
        const auto own = mod_ref_.set_of.find(slot.value);
        if (own != mod_ref_.set_of.end() && own->second == set && slot.maker == 0 && !segment.only_looks_at(i) &&
            (slot.fixed ? segment.rank : 0) != rank) {
          refuse(writer);
        }
      }
    }
    if (rank != 0 && std::ranges::any_of(mod_ref_.segments, [&](const ModRefSummary::Segment& segment) {
          return segment.uses_module && segment.accesses.sets.contains(set);
        })) {
      refuse(writer);
    }
  }

  ExecutionPlan& execution_;
  const ModRefSummary& mod_ref_;
  std::set<std::pair<std::size_t, std::int64_t>> arrivals_;  ///< Each slot sent so far, with the receiving rank.
  std::map<AliasSetId, std::size_t> writers_;                ///< The first segment to write to each lasting set.
};

void add_edges(ExecutionPlan& execution, const ModRefSummary& mod_ref) {
  OrderingBuilder ordering;
  std::set<std::size_t> loose_ends{0};  // The segments that no other waits for yet.
  for (std::size_t number = 1; number < execution.segments.size(); ++number) {
    ExecutionPlan::Segment& segment = execution.segments[number];
    std::vector<std::size_t> producers;
    for (const std::size_t slot : segment.inputs) {
      if (!execution.slots[slot].fixed) {
        producers.push_back(execution.slots[slot].maker);
      }
    }
    const ModRefSummary::Segment& summary = mod_ref.segments[number];
    const std::vector<std::size_t> earlier_ones = ordering.add(number, summary.accesses, std::move(producers));
    std::set<std::size_t> after(earlier_ones.begin(), earlier_ones.end());
    const auto lasts = [&](const auto& access) { return mod_ref.lasting.contains(access.first); };
    segment.in_turn = summary.is_observable || std::ranges::any_of(summary.accesses.sets, lasts);
    // An observable segment waits for all earlier ones, as its effects must not happen if one of them raises.
    if (segment.in_turn || execution.takes_gradients || number + 1 == execution.segments.size()) {
      after.insert(loose_ends.begin(), loose_ends.end());
    }
    segment.after = after.empty() ? std::vector<std::size_t>{0} : std::vector(after.begin(), after.end());
    for (const std::size_t earlier : segment.after) {
      loose_ends.erase(earlier);
    }
    loose_ends.insert(number);
  }
}

void mark_changing_outputs(ExecutionPlan& execution, const ModRefSummary& mod_ref) {
  std::set<std::pair<std::int64_t, AliasSetId>> written;  // Alias sets, by rank.
  for (std::size_t number = execution.segments.size(); number-- > 0;) {
    ExecutionPlan::Segment& segment = execution.segments[number];
    segment.outputs_change = std::ranges::any_of(segment.outputs, [&](std::size_t slot) {
      const auto set = mod_ref.set_of.find(execution.slots[slot].value);
      return set != mod_ref.set_of.end() &&
             (mod_ref.lasting.contains(set->second) || written.contains({segment.rank, set->second}));
    });
    for (const auto& [set, is_written] : mod_ref.segments[number].accesses.sets) {
      if (is_written) {
        written.emplace(segment.rank, set);
      }
    }
  }
}

}  // namespace

void order_segments(ExecutionPlan& execution, const jit::Module& split) {
  const ModRefSummary mod_ref = summarize_mod_ref(execution, split);
  if (std::ranges::any_of(execution.segments,
                          [](const ExecutionPlan::Segment& segment) { return segment.rank != 0; })) {
    WriteCarrier(execution, mod_ref).run();
  }
  add_edges(execution, mod_ref);
  mark_changing_outputs(execution, mod_ref);
  if (std::ranges::any_of(execution.segments,
                          &ExecutionPlan::Segment::in_turn)) {  // Replicas' states would diverge.
    for (ExecutionPlan::Segment& segment : execution.segments) {
      segment.devices.resize(std::min<std::size_t>(segment.devices.size(), 1));
    }
  }
}

}  // namespace cleave
