#include <algorithm>

#include "cost/memory.h"
#include "support/fail.h"

namespace cleave {
namespace {

constexpr std::size_t kNever = SIZE_MAX;

bool reads(const Step& step, ValueId value) {
  return std::ranges::any_of(step.uses,
                             [&](const Use& use) { return use.value == value && use.kind == Use::Kind::kRead; });
}

/// Inverts `last`: for each step, the values whose entry is that step.
Rows<std::size_t, ValueId> by_step(const TaskGraph& graph, const IdVector<ValueId, std::size_t>& last) {
  return {graph.steps.size(), [&](const auto& add) {
            for (const ValueId id : last.ids()) {
              if (last[id] != kNever) {
                add(last[id], id);
              }
            }
          }};
}

}  // namespace

MemoryTracker::MemoryTracker(const TaskGraph& graph, const Devices& devices, const std::vector<TaskId>& order,
                             Options options)
    : graph_(graph),
      devices_(devices),
      options_(options),
      totals_(devices.size()),
      home_(graph.values.size(), kNoBuffer),
      copies_(graph.values.size(), kNoBuffer) {
  buffers_.reserve(graph.values.size() + (graph.values.size() / 8));
  for (const Weight& weight : graph.weights) {
    buffers_.push_back({weight.first_user == kNone<TaskId> ? devices.caller() : kNone<DeviceId>, 0, 1, kNoBuffer});
  }
  for (const DeviceId id : devices.ids()) {
    totals_[id].has_segments = devices.has_segments(id);
  }
  const BufferId host = allocate(devices.caller(), 0, kNoBuffer);

  IdVector<ValueId, std::size_t> last_use(graph.values.size(), kNever);
  IdVector<ValueId, std::size_t> last_read(graph.values.size(), kNever);
  for (const TaskId task : order) {
    for (std::size_t at = graph.tasks[task].first_step; at < graph.tasks[task].last_step; ++at) {
      for (const Use& use : graph.steps[at].uses) {
        last_use[root(use.value)] = at;
        if (use.kind != Use::Kind::kHold) {
          last_read[use.value] = at;
        }
      }
      for (const ValueId value : graph.steps[at].makes) {
        last_use[value] = at;
      }
    }
  }
  for (const ValueId id : graph.values.ids()) {
    const Value& value = graph.values[id];
    if (value.maker == kNone<TaskId>) {
      home_[id] = value.weight == kNone<WeightId> ? host : static_cast<BufferId>(value.weight);
      last_use[id] = kNever;
    }
  }
  last_uses_ = by_step(graph, last_use);
  last_reads_ = by_step(graph, last_read);
}

void MemoryTracker::place_weight(WeightId weight, DeviceId home) {
  buffers_[index(weight)].device = home;
  totals_[home].weights += devices_.allocation(home, graph_.weights[weight].bytes);
}

void MemoryTracker::place_weights(const Placement& placement) {
  for (const WeightId id : placement.home.ids()) {
    if (placement.in_file.contains(id)) {
      buffers_[index(id)].device = kFile;
      file_reader_ = placement.home[id];
    } else if (placement.home[id] != kNone<DeviceId>) {
      place_weight(id, placement.home[id]);
    }
  }
  if (placement.offloaded.empty()) {
    return;
  }
  options_.lockstep = true;
  refetch_ = placement.refetch;
  for (const WeightId id : placement.offloaded) {
    buffers_[index(id)].is_fetched = true;
  }
  schedule_fetches(placement);
}

void MemoryTracker::schedule_fetches(const Placement& placement) {
  IdVector<TaskId, std::size_t> first_step(graph_.tasks.size(), kNever);
  for (std::size_t at = graph_.steps.size(); at-- > 0;) {
    first_step[graph_.steps[at].task] = at;
  }
  DeviceSet targets;
  for (const auto& [reader, fetch] : placement.fetches) {
    targets.set(index(placement.device[reader]));
    if (fetch.start != reader && first_step[reader] != kNever) {
      // A view that runs beside its base has no step of its own.
      const std::size_t start = first_step[fetch.start] == kNever ? graph_.tasks[graph_.top_of(fetch.start)].first_step
                                                                  : first_step[fetch.start];
      fetches_.emplace(start, first_step[reader]);
    }
  }
  if (file_reader_ != kNone<DeviceId>) {
    totals_[file_reader_].retained += kStagingBytes * static_cast<Bytes>(targets.reset(index(file_reader_)).count());
  }
}

void MemoryTracker::fetch_for(const Step& reader, const Labels& labels) {
  for (const Use& use : reader.uses) {
    const WeightId weight = graph_.values[use.value].weight;
    if (use.kind == Use::Kind::kRead && weight != kNone<WeightId> && buffers_[index(weight)].is_fetched) {
      read(use.value, reader, labels[reader.task]);
    }
  }
}

void MemoryTracker::run(TaskId task, const Labels& labels) {
  for (std::size_t at = graph_.tasks[task].first_step; at < graph_.tasks[task].last_step; ++at) {
    run_one(at, labels);
  }
}

void MemoryTracker::run_one(std::size_t step, const Labels& labels) {
  if (options_.untaken || !graph_.steps[step].untaken) {
    const Step& own = graph_.steps[step];
    const Task& task = graph_.tasks[own.task];
    // A result waits on its device for the method's exit, which is glue that has no operator and makes nothing.
    const bool is_exit = task.kind == TaskKind::kGlue && task.op.empty() && own.makes.empty();
    if (labels[own.task] != working_ && (task.kind == TaskKind::kCompute || is_exit)) {
      hand_over(labels[own.task]);
    }
    for (auto [fetch, end] = fetches_.equal_range(step); fetch != end; ++fetch) {
      fetch_for(graph_.steps[fetch->second], labels);
    }
    run_step(own, labels[own.task]);
    for (const Use& use : refetch_ ? std::span(own.uses) : std::span<const Use>()) {
      const Value& value = graph_.values[use.value];
      if (use.kind == Use::Kind::kRead && value.is_attribute && buffers_[index(value.weight)].is_fetched) {
        release_copies(use.value);
      }
    }
  }
  for (const ValueId value : last_reads_[step]) {
    release_copies(value);
  }
  for (const ValueId value : last_uses_[step]) {
    release(home_[value]);
  }
  if (const TaskId task = graph_.steps[step].task; options_.lockstep && graph_.tasks[task].kind == TaskKind::kCompute) {
    Totals& totals = totals_[labels[task]];
    totals.waiting = std::max(totals.waiting, totals.live - totals.fetched);
    totals.queued = totals.waiting * (devices_.in_flight() - 1);
  }
}

void MemoryTracker::send_early(ValueId value, const Step& reader, DeviceId device) {
  if (home_[root(value)] != kNoBuffer) {  // A view that runs beside its base counts as made by the base's maker.
    read(value, reader, device);
    totals_[device].sent_early += graph_.values[value].bytes;
  }
}

void MemoryTracker::run_step(const Step& step, DeviceId device) {
  for (const Use& use : step.uses) {
    if (use.kind == Use::Kind::kRead) {
      read(use.value, step, device);
    }
  }
  for (const ValueId value : step.makes) {
    make(value, step, device);
  }
  if (step.packed + step.in_arena > 0 && devices_[device].device == "cpu") {
    totals_[device].retained += step.packed;
    extend_arena(totals_[device], step.in_arena * devices_.in_flight());
  }
  const bool is_unfused = step.unfused_workspace > 0 && devices_[device].device != "cpu";
  need_workspace(device, step.workspace + (is_unfused ? step.unfused_workspace : 0) +
                             (devices_.is_like_cuda(device) ? step.cuda_workspace : 0));
}

void MemoryTracker::extend_arena(Totals& totals, Bytes bytes) const {
  if (bytes == 0) {
    return;
  }
  const Bytes before = totals.in_arena;
  totals.in_arena = std::min(totals.in_arena + bytes, graph_.arena.most);
  totals.retained += totals.in_arena - before + (before == 0 ? graph_.arena.fixed * devices_.in_flight() : 0);
}

void MemoryTracker::need_workspace(DeviceId device, Bytes bytes) {
  Totals& totals = totals_[device];
  totals.most_live =
      std::max(totals.most_live, totals.live + (options_.workspace ? devices_.allocation(device, bytes) : 0));
}

void MemoryTracker::hand_over(DeviceId device) {
  working_ = device;
  for (Totals& totals : totals_) {
    totals.waiting = std::max(totals.waiting, totals.live);
    totals.queued = totals.waiting * (devices_.in_flight() - 1);
  }
}

void MemoryTracker::make(ValueId id, const Step& step, DeviceId device) {
  const Value& value = graph_.values[id];
  const ValueId base = value.base == kNone<ValueId> ? value.other_base : value.base;
  BufferId viewed = kNoBuffer;
  if (base != kNone<ValueId>) {
    viewed = reads(step, base) ? local(base, device) : home_of(base);
    retain(viewed);
  }
  if (value.base == kNone<ValueId> || value.other_storage > 0) {
    home_[id] = allocate(device, std::max(value.storage, value.other_storage), kNoBuffer);
    buffers_[home_[id]].also_holds = viewed;
  } else {
    home_[id] = viewed;
  }
  if (const Buffer& buffer = buffers_[home_[id]]; value.retained && buffer.bytes > 0) {
    totals_[buffer.device].retained += buffer.bytes;
  }
}

void MemoryTracker::read(ValueId value, const Step& step, DeviceId device) {
  if (local(value, device) != kNoBuffer) {
    return;
  }
  const Value& sent = graph_.values[value];
  const DeviceId source = buffers_[home_of(value)].device == kFile ? file_reader_ : buffers_[home_of(value)].device;
  set_copies(value, allocate(device, sent.bytes, copies_[value]));
  if (sent.weight != kNone<WeightId> && buffers_[index(sent.weight)].is_fetched) {
    buffers_.back().is_fetched = true;
    totals_[device].fetched += buffers_.back().bytes;
  }
  transfers_.push_back({value, source, step.task});
  need_workspace(device, sent.strided && devices_.is_like_cuda(device) ? sent.bytes : 0);
  if (sent.lazy || (sent.strided && devices_.is_like_cuda(source))) {
    need_workspace(source, sent.bytes);
  }
}

ValueId MemoryTracker::root(ValueId value) const {
  const ValueId same = graph_.values[value].same_as;
  return same == kNone<ValueId> ? value : same;
}

MemoryTracker::BufferId MemoryTracker::home_of(ValueId value) const {
  const BufferId home = home_[root(value)];
  if (home == kNoBuffer) {
    fail("the order uses a result of {} before it exists", graph_.tasks[graph_.values[value].maker].name);
  }
  return home;
}

void MemoryTracker::release_copies(ValueId value) {
  for (BufferId copy = copies_[value]; copy != kNoBuffer; copy = buffers_[copy].next_copy) {
    release(copy);
  }
  set_copies(value, kNoBuffer);
}

MemoryTracker::BufferId MemoryTracker::local(ValueId value, DeviceId device) const {
  const BufferId home = home_of(value);
  if (buffers_[home].device == device || buffers_[home].device == kNone<DeviceId>) {
    return home;
  }
  BufferId copy = copies_[value];
  while (copy != kNoBuffer && buffers_[copy].device != device) {
    copy = buffers_[copy].next_copy;
  }
  return copy;
}

MemoryTracker::BufferId MemoryTracker::allocate(DeviceId device, Bytes bytes, BufferId next_copy) {
  buffers_.push_back({device, devices_.allocation(device, bytes), 1, next_copy});
  totals_[device].live += buffers_.back().bytes;
  return static_cast<BufferId>(buffers_.size() - 1);
}

void MemoryTracker::retain(BufferId buffer) {
  ++buffers_[buffer].references;
  changes_.push_back({Change::Kind::kRetain, static_cast<std::uint32_t>(buffer), kNoBuffer});
}

void MemoryTracker::release(BufferId buffer) {
  // There is no buffer if the value's step is in an untaken branch, and was skipped.
  for (; buffer != kNoBuffer; buffer = buffers_[buffer].also_holds) {
    changes_.push_back({Change::Kind::kRelease, static_cast<std::uint32_t>(buffer), kNoBuffer});
    if (--buffers_[buffer].references > 0) {
      return;
    }
    Totals& totals = totals_[buffers_[buffer].device];
    totals.live -= buffers_[buffer].bytes;
    totals.fetched -= buffers_[buffer].is_fetched ? buffers_[buffer].bytes : 0;
  }
}

void MemoryTracker::set_copies(ValueId value, BufferId first) {
  if (copies_[value] != first) {
    changes_.push_back({Change::Kind::kCopies, static_cast<std::uint32_t>(value), copies_[value]});
    copies_[value] = first;
  }
}

MemoryTracker::Mark MemoryTracker::mark() const {
  return {totals_, buffers_.size(), changes_.size(), transfers_.size(), working_};
}

void MemoryTracker::roll_back(const Mark& mark) {
  for (; changes_.size() > mark.changes; changes_.pop_back()) {
    const Change& change = changes_.back();
    if (change.kind == Change::Kind::kCopies) {
      copies_[static_cast<ValueId>(change.target)] = change.old;
    } else {
      buffers_[change.target].references += change.kind == Change::Kind::kRetain ? -1 : 1;
    }
  }
  totals_ = mark.totals;
  working_ = mark.working;
  buffers_.resize(mark.buffers);
  transfers_.resize(mark.transfers);
}

}  // namespace cleave
