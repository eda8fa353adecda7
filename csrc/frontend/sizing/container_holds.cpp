#include "frontend/sizing/container_holds.h"

#include <algorithm>
#include <unordered_set>

namespace cleave {
namespace {

/// `release_dropped` looks at this many containers for each call, on average.
constexpr std::size_t kLooksForEachCall = 8;

bool is_container(const c10::IValue& value) {
  return value.isList() || value.isTuple() || value.isGenericDict() || value.isObject();
}

}  // namespace

void ContainerHolds::hold_until(const c10::IValue& value, std::size_t step) {
  if (!is_container(value)) {
    recorder_.hold_at(step, value);
    return;
  }
  const auto [found, is_new] = numbers_.try_emplace(value.internalToPointer(), next_number_);
  if (is_new) {
    pending_.emplace(next_number_++, Pending{value, step});
  } else if (Pending& known = pending_.at(found->second); step > known.step) {
    known.step = step;
    known.is_handed_over = false;
  }
}

void ContainerHolds::hand_over(const c10::IValue& part, const c10::IValue& whole) {
  hold(whole);
  if (const auto found = numbers_.find(part.internalToPointer()); found != numbers_.end()) {
    pending_.at(found->second).is_handed_over = true;
  }
}

void ContainerHolds::hold_removed(const c10::IValue& container, const std::vector<c10::IValue>& elements) {
  const auto found = is_container(container) ? numbers_.find(container.internalToPointer()) : numbers_.end();
  const std::size_t step = found == numbers_.end() ? recorder_.step_index() : pending_.at(found->second).step;
  for (const c10::IValue& element : elements) {
    hold_until(element, step);
  }
}

void ContainerHolds::release(std::size_t number) {
  const Pending last = std::move(pending_.extract(number).mapped());
  numbers_.erase(last.container.internalToPointer());
  if (!last.is_handed_over) {
    for (const c10::IValue& element : elements_of(last.container)) {
      hold_until(element, last.step);
    }
  }
}

void ContainerHolds::release_dropped() {
  if (++calls_since_sweep_ * kLooksForEachCall < pending_.size()) {
    return;
  }
  calls_since_sweep_ = 0;
  for (auto entry = pending_.begin(); entry != pending_.end();) {
    const std::size_t number = entry->first;
    if (entry->second.container.use_count() == 1) {
      release(number);
    }
    entry = pending_.upper_bound(number);
  }
}

void ContainerHolds::release_all() {
  std::vector<Pending> all;
  all.reserve(pending_.size());
  for (auto& [number, each] : pending_) {
    all.push_back(std::move(each));
  }
  pending_.clear();
  numbers_.clear();
  // The latest come first, so that a container inside several others is listed once, at the last step of them all.
  std::ranges::stable_sort(all, std::greater{}, &Pending::step);
  std::unordered_set<const void*> listed;
  for (const Pending& each : all) {
    if (each.is_handed_over) {
      listed.insert(each.container.internalToPointer());
    }
    std::vector<c10::IValue> inside{each.container};
    for (std::size_t at = 0; at < inside.size(); ++at) {
      if (!is_container(inside[at])) {
        recorder_.hold_at(each.step, inside[at]);
      } else if (listed.insert(inside[at].internalToPointer()).second) {
        std::ranges::move(elements_of(inside[at]), std::back_inserter(inside));
      }
    }
  }
}

}  // namespace cleave
