// Schedules the fetches of a FetchTimeline, for one choice of homes.

#include <algorithm>
#include <ranges>

#include "cost/fetch_timeline.h"

namespace cleave {

Seconds FetchTimeline::time_of(const Copy& copy, const Home& home) const {
  const auto bytes = static_cast<double>(copy.bytes);
  const Seconds sending = home.device == copy.to ? 0 : lowering_.problem.link_cost(home.device, copy.to).time(bytes);
  return copy.count * (home.in_file ? std::max(sending, bytes / kFileBandwidth) : sending);
}

const FetchTimeline::Outcome& FetchTimeline::schedule(const Homes& homes) {
  if (fits(homes)) {
    start_early(homes);
    waits_with(1);
  }
  return outcome_;
}

// Also fills `free_` with the room that is left.
bool FetchTimeline::fits(const Homes& homes, DeviceId only) {
  const Devices& devices = lowering_.devices;
  DeviceBytes& spare = outcome_.spare = room_;
  DeviceId file_reader = kNone<DeviceId>;
  for (std::size_t at = 0; at < candidates_.size(); ++at) {
    if (homes[at].in_file) {
      file_reader = homes[at].device;
    } else {
      spare[homes[at].device] -=
          devices.allocation(homes[at].device, lowering_.graph.weights[candidates_[at].weight].bytes);
    }
  }
  if (file_reader != kNone<DeviceId>) {
    spare[file_reader] -= kStagingBytes * (std::ssize(targets_) - std::ranges::count(targets_, file_reader));
  }
  const auto counts = [&](DeviceId device) { return only == kNone<DeviceId> || device == only; };
  for (const DeviceId device : targets_ | std::views::filter(counts)) {
    free_[device].assign(slots_.size() + 1, 0);  // First, the change in the copies' bytes at each slot.
  }
  for (const Copy& copy : copies_) {
    if (counts(copy.to) && homes[copy.candidate] != Home{copy.to}) {
      const Bytes bytes = devices.allocation(copy.to, copy.bytes);
      free_[copy.to][copy.first] += bytes;
      free_[copy.to][copy.last + 1] -= bytes;
    }
  }
  for (const DeviceId device : targets_ | std::views::filter(counts)) {
    Bytes left = spare[device];
    for (std::size_t slot = 0; slot < slots_.size(); ++slot) {
      left -= free_[device][slot];
      free_[device][slot] = left - need_[device][slot];
      spare[device] = std::min(spare[device], free_[device][slot]);
    }
  }
  return (only == kNone<DeviceId> ? std::ranges::min(spare) : spare[only]) >= 0;
}

void FetchTimeline::start_early(const Homes& homes) {
  IdVector<DeviceId, std::size_t> previous(room_.size());
  outcome_.link_time = 0;
  ahead_.clear();
  for (Group& group : groups_) {
    const Slot& reader = slots_[group.slot];
    Bytes room = 0;
    bool is_from_the_host = true;
    group.bytes = 0;
    group.time = 0;
    for (std::size_t at = group.first_copy; at < group.end_copy; ++at) {
      const Copy& copy = copies_[at];
      if (const Home& home = homes[copy.candidate]; home != Home{copy.to}) {
        room += lowering_.devices.allocation(copy.to, copy.bytes);
        group.bytes += copy.bytes;
        group.time += time_of(copy, home);
        is_from_the_host = is_from_the_host && lowering_.devices[home.device].device == "cpu";
      }
    }
    outcome_.link_time += group.time;
    group.start = group.slot;
    if (group.bytes == 0 || group.earliest == group.slot || !is_from_the_host) {
      continue;
    }
    std::vector<Bytes>& free = free_[reader.device];
    // In a branch that is not taken, the link is as free as it ever is, and no order has to be kept.
    const std::size_t earliest = std::max(group.earliest, group.time > 0 ? previous[reader.device] : 0);
    for (std::size_t slot = group.slot; slot > earliest && free[slot - 1] >= room; --slot) {
      group.start = slots_[slot - 1].may_start && slots_[slot - 1].block == reader.block ? slot - 1 : group.start;
    }
    for (std::size_t slot = group.start; slot < group.slot; ++slot) {
      free[slot] -= room;
    }
    if (group.time > 0) {
      previous[reader.device] = group.start;
      ahead_.push_back(&group - groups_.data());
    }
  }
  if (targets_.size() > 1) {
    std::ranges::stable_sort(ahead_, {}, [&](std::size_t group) { return groups_[group].start; });
  }
}

const IdVector<DeviceId, Seconds>& FetchTimeline::waits_with(double slowness) {
  const bool has_one_clock = lowering_.problem.objective == Objective::kLatency;
  IdVector<DeviceId, Seconds> clocks(room_.size());
  IdVector<DeviceId, Seconds> link_free(room_.size());
  const auto clock_of = [&](DeviceId device) -> Seconds& { return clocks[has_one_clock ? DeviceId{} : device]; };
  const auto send = [&](Group& group) {
    const DeviceId device = slots_[group.slot].device;
    group.arrival = link_free[device] = std::max(link_free[device], clock_of(device)) + (slowness * group.time);
  };
  outcome_.waits = IdVector<DeviceId, Seconds>(room_.size());
  auto starting = ahead_.begin();
  auto group = groups_.begin();
  for (std::size_t slot = 0; slot < slots_.size(); ++slot) {
    const DeviceId device = slots_[slot].device;
    const bool has_group = group != groups_.end() && group->slot == slot;
    // A fetch that cannot start ahead goes before those that are queued, and holds them up.
    if (has_group && group->time > 0 && (starting == ahead_.end() || &groups_[*starting] != &*group) &&
        group->start == slot) {
      group->arrival = clock_of(device) + (slowness * group->time);
      link_free[device] = std::max(link_free[device], clock_of(device)) + (slowness * group->time);
    }
    for (; starting != ahead_.end() && groups_[*starting].start == slot; ++starting) {
      send(groups_[*starting]);
    }
    if (has_group) {
      group->wait = group->time > 0 ? std::max(group->arrival - clock_of(device), 0.0) : 0;
      outcome_.waits[device] += group->wait;
      clock_of(device) += group->wait;
      ++group;
    }
    clock_of(device) += slots_[slot].time;
  }
  return outcome_.waits;
}

void FetchTimeline::apply(const Homes& homes, Placement& placement) {
  const TaskGraph& graph = lowering_.graph;
  placement.offloaded.clear();
  placement.in_file.clear();
  placement.fetches.clear();
  for (std::size_t at = 0; at < candidates_.size(); ++at) {
    const WeightId weight = candidates_[at].weight;
    placement.home[weight] = homes[at].device;
    if (homes[at] != Home{candidates_[at].reader} ||
        homes[at] != Home{placement.device[graph.weights[weight].first_user]}) {
      placement.offloaded.insert(weight);
    }
    if (homes[at].in_file) {
      placement.in_file.insert(weight);
    }
  }
  if (!fits(homes)) {  // Then nothing starts ahead, which shows the least that the homes need.
    for (std::vector<Bytes>& free : free_) {
      std::ranges::fill(free, 0);
    }
  }
  start_early(homes);
  waits_with(1);
  for (const Group& group : groups_) {
    if (group.bytes > 0) {
      Fetch& fetch =
          placement.fetches.try_emplace(slots_[group.slot].task, Fetch{slots_[group.start].task}).first->second;
      fetch.bytes += group.time > 0 ? group.bytes : 0;
      fetch.time += group.time;
      fetch.wait += group.wait;
    }
  }
}

}  // namespace cleave
