#include "runtime/ordering.h"

#include <algorithm>
#include <ranges>

#include "core/fail.h"
#include "runtime/footprints.h"

namespace cleave {
namespace {

class WriteCarrier {
 public:
  WriteCarrier(Course& course, const Footprints& footprints) : course_(course), footprints_(footprints) {}

  void run() {
    for (std::size_t number = 1; number < course_.steps.size(); ++number) {
      const Course::Step& step = course_.steps[number];
      for (std::size_t i = 0; i < step.inputs.size(); ++i) {
        if (!step.only_looks_at(i) && is_foreign(step.inputs[i], step.rank)) {
          arrivals_.emplace(step.inputs[i], step.rank);
        }
      }
      for (const auto& [family, changed] : footprints_.steps[number].changed) {
        carry(number, family, changed);
      }
    }
    for (const auto& [family, writer] : writers_) {
      check_lasting(family, writer);
    }
  }

 private:
  using Values = std::set<const jit::Value*>;

  [[noreturn]] void refuse(std::size_t number) const {
    const std::string& stage = course_.steps[number].stage;
    fail(
        "{} writes in place to a tensor or a list that another rank uses too, and ranks hold copies\n  keep those "
        "operators on one rank, with keep_together or pin",
        stage.empty() ? "the method" : stage);
  }

  [[nodiscard]] bool is_foreign(std::size_t slot, std::int64_t rank) const {
    return !course_.slots[slot].fixed && course_.steps[course_.slots[slot].maker].rank != rank;
  }

  /// The slots of these values that steps from `first` on read, and that are there before it.
  [[nodiscard]] std::set<std::size_t> live_at(std::size_t first, const Values& values) const {
    std::set<std::size_t> live;
    for (const Course::Step& step : course_.steps | std::views::drop(first)) {
      for (std::size_t i = 0; i < step.inputs.size(); ++i) {
        const Course::Slot& slot = course_.slots[step.inputs[i]];
        if (values.contains(slot.value) && slot.maker < first && !step.only_looks_at(i)) {
          live.insert(step.inputs[i]);
        }
      }
    }
    return live;
  }

  void carry(std::size_t number, std::size_t family, const Values& changed) {
    const std::int64_t rank = course_.steps[number].rank;
    const std::set<std::size_t> live = live_at(number, changed);
    const auto matters = [&](const auto& arrival) {
      return arrival.second == rank && changed.contains(course_.slots[arrival.first].value);
    };
    // Values that shared memory no longer do once they have travelled. One that came alone is safe with its own views.
    const auto came = std::ranges::count_if(arrivals_, matters);
    const auto left = std::ranges::count_if(arrivals_, [&](const auto& arrival) {
      return changed.contains(course_.slots[arrival.first].value) && !is_foreign(arrival.first, rank);
    });
    const bool may_be_apart = came > 1 || (came == 1 && left > 0) ||
                              std::ranges::any_of(live, [&](std::size_t slot) { return is_foreign(slot, rank); });
    // The caller and the next request see only the original, and one that went away and came back is a copy.
    const bool is_lost = footprints_.lasting.contains(family) &&
                         (came > 0 || course_.steps[writers_.try_emplace(family, number).first->second].rank != rank);
    if ((live.size() > 1 && may_be_apart) || is_lost) {
      refuse(number);
    }
    std::ranges::for_each(live, [&](std::size_t slot) { hand_on(number, slot); });
  }

  void hand_on(std::size_t number, std::size_t slot) {
    const std::size_t renamed = course_.slots.size();
    bool is_read_later = false;
    for (Course::Step& later : course_.steps | std::views::drop(number + 1)) {
      is_read_later = is_read_later || std::ranges::count(later.inputs, slot) > 0;
      std::ranges::replace(later.inputs, slot, renamed);
    }
    if (!is_read_later) {
      return;
    }
    Course::Step& step = course_.steps[number];
    const std::size_t place = std::ranges::find(step.inputs, slot) - step.inputs.begin();
    if (place == step.inputs.size()) {
      step.inputs.push_back(slot);
      step.graph->addInput()->setType(c10::unshapedType(course_.slots[slot].value->type()));
    }
    step.graph->registerOutput(step.graph->inputs()[place]);
    step.outputs.push_back(renamed);
    course_.slots.push_back({course_.slots[slot].value, number});
  }

  /// The module's state is right only on the rank that writes to it, and an argument is rank 0's.
  void check_lasting(std::size_t family, std::size_t writer) const {
    const std::int64_t rank = course_.steps[writer].rank;
    for (const Course::Step& step : course_.steps) {
      for (std::size_t i = 0; i < step.inputs.size(); ++i) {
        const Course::Slot& slot = course_.slots[step.inputs[i]];
        const auto own = footprints_.family_of.find(slot.value);
        if (own != footprints_.family_of.end() && own->second == family && slot.maker == 0 && !step.only_looks_at(i) &&
            (slot.fixed ? step.rank : 0) != rank) {
          refuse(writer);
        }
      }
    }
    if (rank != 0 && std::ranges::any_of(footprints_.steps, [&](const Footprints::Step& step) {
          return step.uses_module && step.families.contains(family);
        })) {
      refuse(writer);
    }
  }

  Course& course_;
  const Footprints& footprints_;
  std::set<std::pair<std::size_t, std::int64_t>> arrivals_;  ///< Slots, and the ranks that have got them so far.
  std::map<std::size_t, std::size_t> writers_;               ///< The first of each lasting family.
};

void add_edges(Course& course, const Footprints& footprints) {
  struct History {
    std::size_t writer = 0;
    std::vector<std::size_t> readers;
  };
  std::map<std::size_t, History> histories;
  std::set<std::size_t> loose_ends{0};  // Whatever follows these follows all steps so far.
  for (std::size_t number = 1; number < course.steps.size(); ++number) {
    Course::Step& step = course.steps[number];
    std::set<std::size_t> after;
    for (const std::size_t slot : step.inputs) {
      if (!course.slots[slot].fixed) {
        after.insert(course.slots[slot].maker);
      }
    }
    step.in_turn = footprints.steps[number].is_observable;
    for (const auto& [family, is_written] : footprints.steps[number].families) {
      History& history = histories[family];
      after.insert(history.writer);
      if (!is_written) {
        history.readers.push_back(number);
      } else {
        after.insert(history.readers.begin(), history.readers.end());
        history = {number, {}};
      }
      step.in_turn = step.in_turn || footprints.lasting.contains(family);
    }
    // What can be seen from outside must not happen if an earlier step raises.
    if (step.in_turn || course.takes_gradients || number + 1 == course.steps.size()) {
      after.insert(loose_ends.begin(), loose_ends.end());
    }
    step.after = after.empty() ? std::vector<std::size_t>{0} : std::vector(after.begin(), after.end());
    std::ranges::for_each(step.after, [&](std::size_t earlier) { loose_ends.erase(earlier); });
    loose_ends.insert(number);
  }
}

void mark_changing_outputs(Course& course, const Footprints& footprints) {
  std::set<std::pair<std::int64_t, std::size_t>> written;  // Families, by rank.
  for (std::size_t number = course.steps.size(); number-- > 0;) {
    Course::Step& step = course.steps[number];
    step.outputs_change = std::ranges::any_of(step.outputs, [&](std::size_t slot) {
      const auto family = footprints.family_of.find(course.slots[slot].value);
      return family != footprints.family_of.end() &&
             (footprints.lasting.contains(family->second) || written.contains({step.rank, family->second}));
    });
    for (const auto& [family, is_written] : footprints.steps[number].families) {
      if (is_written) {
        written.emplace(step.rank, family);
      }
    }
  }
}

}  // namespace

void order_steps(Course& course, const jit::Module& split) {
  const Footprints footprints = footprints_of(course, split);
  if (std::ranges::any_of(course.steps, [](const Course::Step& step) { return step.rank != 0; })) {
    WriteCarrier(course, footprints).run();
  }
  add_edges(course, footprints);
  mark_changing_outputs(course, footprints);
  if (std::ranges::any_of(course.steps, &Course::Step::in_turn)) {  // Copies would each have a state of their own.
    std::ranges::for_each(
        course.steps, [](Course::Step& step) { step.devices.resize(std::min<std::size_t>(step.devices.size(), 1)); });
  }
}

}  // namespace cleave
