#include <algorithm>
#include <cmath>

#include "support/json.h"
#include "support/text.h"
#include "views/overview.h"
#include "views/streaming.h"
#include "views/views.h"

namespace cleave {
namespace {

class Process {
 public:
  Process(Json& events, int id, const char* name, const Plan& plan) : events_(events), id_(id) {
    events.push_back({{"ph", "M"}, {"name", "process_name"}, {"pid", id}, {"args", {{"name", name}}}});
    for (std::size_t device = 0; device < plan.devices.size(); ++device) {
      events.push_back({{"ph", "M"},
                        {"name", "thread_name"},
                        {"pid", id},
                        {"tid", thread_of(device)},
                        {"args", {{"name", one_line(label_of(plan.devices[device]))}}}});
    }
  }

  /// Adds a row for the link to a device. Returns the number under which `add` takes it.
  std::size_t add_link(const Plan& plan, std::size_t device) {
    const std::size_t row = plan.devices.size() + 1 + device;
    events_.push_back({{"ph", "M"},
                       {"name", "thread_name"},
                       {"pid", id_},
                       {"tid", thread_of(row)},
                       {"args", {{"name", "fetches for " + one_line(plan.devices[device].name)}}}});
    return row;
  }

  /// Rounds both ends to nanoseconds, as the trace viewer will, so that slices nest and do not overlap.
  void add(std::string_view name, const char* kind, std::size_t device, Seconds start, Seconds end, Json arguments) {
    const double first = std::round(start * 1e9);
    const double last = std::round(end * 1e9);
    if (last > first) {
      events_.push_back({{"ph", "X"},
                         {"name", one_line(name)},
                         {"cat", kind},
                         {"pid", id_},
                         {"tid", thread_of(device)},
                         {"ts", first / 1e3},
                         {"dur", (last - first) / 1e3},
                         {"args", std::move(arguments)}});
    }
  }

 private:
  [[nodiscard]] std::size_t thread_of(std::size_t device) const { return (std::size_t{1000} * id_) + device; }

  Json& events_;
  int id_;
};

void add_prediction(const Plan& plan, Process process) {
  const Located located = locate(plan);
  const std::vector<Seconds> starts = starts_of(plan, located);
  std::vector<Seconds> first;  // When each stage's first node starts,
  std::vector<Seconds> last;   // and when its last one ends.
  for (std::size_t i = 0; i < plan.stages.size(); ++i) {
    const Plan::Stage& stage = plan.stages[i];
    first.push_back(stage.start + stage.time);
    process.add(stage.name, "stage", device_of(plan, i), stage.start, first[i], {{"nodes", stage.nodes.size()}});
  }
  const std::vector<Seconds> ends = first;
  last = ends;
  for (std::size_t i = 0; i < starts.size(); ++i) {
    const Plan::Node& node = *located.nodes[i];
    const std::size_t stage = located.leaves[i].label;
    const Seconds waiting =
        std::max(starts[i] - node.wait, first[stage] <= starts[i] ? last[stage] : plan.stages[stage].start);
    process.add("wait", "wait", device_of(plan, stage), node.wait > 0 ? waiting : starts[i], starts[i],
                {{"node", node.name}});
    first[stage] = std::min(first[stage], waiting);
    last[stage] = std::min(starts[i] + node.time, ends[stage]);
    process.add(node.name, "node", device_of(plan, stage), starts[i], last[stage],
                {{"weight_bytes", node.weight_bytes}, {"memory_bytes", node.memory_bytes}});
  }
  std::map<std::size_t, std::size_t> links;
  for (const TimedFetch& fetch : timed_fetches(plan, located)) {
    const std::size_t device = device_of(plan, located.leaves[fetch.node].label);
    if (device < plan.devices.size()) {
      const std::size_t row = links.contains(device) ? links[device] : links[device] = process.add_link(plan, device);
      process.add(located.nodes[fetch.node]->name, "fetch", row, fetch.start, fetch.end, {{"bytes", fetch.bytes}});
    }
  }
  std::unordered_map<std::string_view, Bytes> received;
  std::unordered_map<std::string_view, Bytes> returned;
  for (const Plan::Transfer& each : plan.transfers) {
    received[each.to] += each.bytes;
    returned[each.from] += each.to == "output" ? each.bytes : 0;
  }
  for (std::size_t i = 0; i < plan.stages.size(); ++i) {
    const Plan::Stage& stage = plan.stages[i];
    process.add("transfers", "transfer", device_of(plan, i), stage.start, first[i], {{"bytes", received[stage.name]}});
    if (returned[stage.name] > 0) {
      process.add("results", "transfer", device_of(plan, i), last[i], ends[i], {{"bytes", returned[stage.name]}});
    }
  }
}

}  // namespace

std::string trace_of(const Plan& plan, const std::vector<StageRun>& runs) {
  Json events = Json::array();
  add_prediction(plan, {events, 1, "predicted", plan});
  if (!runs.empty()) {
    Process measured(events, 2, "measured", plan);
    const Seconds first = std::ranges::min(runs, {}, &StageRun::start).start;
    for (const StageRun& run : runs) {
      measured.add(run.stage, "stage", run.device, run.start - first, run.end - first, {{"request", run.request}});
    }
  }
  // Perfetto would show a letter's escape, not the letter.
  return format_json(object_of({{"displayTimeUnit", "ns"}, {"traceEvents", std::move(events)}}), {"traceEvents"},
                     /*in_ascii=*/false);
}

std::string Plan::to_trace() const {
  return trace_of(*this, {});
}

}  // namespace cleave
