#include "partition/memory_budget.h"

#include <algorithm>

#include "cost/evaluate.h"

namespace cleave {

bool MemoryBudget::admit(const DeviceBytes& actual, const std::function<DeviceBytes()>& estimate) {
  if (fits(actual, capacities_)) {
    return true;
  }
  const DeviceBytes estimated = estimate();
  for (const DeviceId id : actual.ids()) {
    const Bytes excess = actual[id] - capacities_[id];
    if (excess > 0 && backoff_ == Backoff::kWholeExcess) {
      room_[id] = std::min(room_[id], estimated[id]) - excess;
    } else if (excess > 0 && estimated[id] <= room_[id]) {
      room_[id] = std::max(estimated[id] - 1 - (excess / 2), room_[id] - (room_[id] / 4));
    }
  }
  return false;
}

void MemoryBudget::retry(int most_rounds, const std::function<void(int)>& attempt) {
  for (int round = 0; round < most_rounds && (round == 0 || has_shrunk()); ++round) {
    room_at_start_ = room_;
    attempt(round);
  }
}

}  // namespace cleave
