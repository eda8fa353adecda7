#include <cleave/plan.h>

#include "graph/devices.h"
#include "plan/cuts_json.h"
#include "plan/profile_json.h"
#include "support/fail.h"
#include "support/json.h"
#include "support/text.h"

namespace cleave {
namespace {

// Computed figures, such as sizes and times, are optional, so that a person can add a device or a stage without them.

std::string device_text(const JsonView& json) {
  return canonical_device(json.text());
}

Plan::Objective read_objective(const JsonView& json) {
  Plan::Objective objective;
  Fields fields(json);
  fields.require("name", objective.name, &JsonView::word);
  fields.read("value", objective.value, &JsonView::number);
  fields.read("lower_bound", objective.lower_bound, &JsonView::number);
  fields.finish();
  return objective;
}

Plan::Sizing read_sizing(const JsonView& json) {
  json.allow_only({"method", "nodes", "calls"});
  return {json["method"].text(), json["nodes"].texts(), json.find("calls") ? json["calls"].count() : 0};
}

Plan::Device read_planned_device(const JsonView& json) {
  Plan::Device device;
  Fields fields(json);
  fields.require("device", device.device, device_text);
  device.name = device.device;
  fields.read("name", device.name, &JsonView::text);
  fields.read("cores", device.cores, &JsonView::counts);
  fields.read("rank", device.rank, &JsonView::count);
  fields.read("memory", device.memory, &JsonView::bytes);
  fields.read("reserve", device.reserve, &JsonView::bytes);
  fields.read("flops", device.flops, &JsonView::number);
  fields.read("bandwidth", device.bandwidth, &JsonView::number);
  fields.read("asynchronous", device.asynchronous, &JsonView::flag);
  fields.read("like_cuda", device.like_cuda, &JsonView::flag);
  fields.read("segments", device.segments, &JsonView::flag);
  fields.read("segment_bytes", device.segment_bytes, &JsonView::count);
  fields.read("weight_bytes", device.weight_bytes, &JsonView::count);
  fields.read("streamed_bytes", device.streamed_bytes, &JsonView::count);
  fields.read("file_bytes", device.file_bytes, &JsonView::count);
  fields.read("workspace_bytes", device.workspace_bytes, &JsonView::count);
  fields.read("cache_bytes", device.cache_bytes, &JsonView::count);
  fields.read("branch_bytes", device.branch_bytes, &JsonView::count);
  fields.read("waiting_bytes", device.waiting_bytes, &JsonView::count);
  fields.read("peak_bytes", device.peak_bytes, &JsonView::count);
  fields.finish();
  return device;
}

Plan::Stage read_stage(const JsonView& json) {
  Plan::Stage stage;
  Fields fields(json);
  fields.require("name", stage.name, &JsonView::text);
  fields.require("device", stage.device, &JsonView::text);
  fields.read("logical_device_ids", stage.logical_device_ids, list_of([](const JsonView& id) {
                return static_cast<int>(std::min<std::int64_t>(id.count(), kMostDevices));
              }));
  fields.read("size_bytes", stage.size_bytes, &JsonView::count);
  fields.read("start", stage.start, &JsonView::number);
  fields.read("time", stage.time, &JsonView::number);
  fields.read("after", stage.after, &JsonView::texts);
  fields.read("inputs", stage.inputs, &JsonView::texts);
  fields.read("outputs", stage.outputs, &JsonView::texts);
  fields.require("nodes", stage.nodes, &JsonView::texts);
  fields.finish();
  return stage;
}

Plan::CacheTensor read_cache_tensor(const JsonView& json) {
  json.allow_only({"name", "device", "bytes"});
  return {json["name"].text(), json["device"].text(), json["bytes"].count()};
}

Plan::Region read_region(const JsonView& json) {
  json.allow_only({"node", "blocks"});
  return {json["node"].text(), list_of(&JsonView::texts)(json["blocks"])};
}

Plan::Transfer read_transfer(const JsonView& json) {
  json.allow_only({"value", "from", "to", "bytes", "time", "early"});
  const bool early = json.find("early") && json["early"].flag();
  return {json["value"].text(),  json["from"].text(),   json["to"].text(),
          json["bytes"].count(), json["time"].number(), early};
}

Plan::Fetch read_fetch(const JsonView& json) {
  json.allow_only({"node", "starts_before", "bytes", "time"});
  return {json["node"].text(), json["starts_before"].text(), json["bytes"].count(), json["time"].number()};
}

Plan::Reason read_reason(const JsonView& json) {
  json.allow_only({"why", "nodes"});
  return {json["why"].text(), json["nodes"].texts()};
}

FusedGroup read_group(const JsonView& json) {
  json.allow_only({"name", "nodes", "bytes_saved"});
  return {json["name"].text(), json["nodes"].texts(), json["bytes_saved"].count()};
}

Plan::Advice read_advice(const JsonView& json) {
  json.allow_only({"device", "more_bytes", "op", "value"});
  return {json["device"].text(), json["more_bytes"].count(), json["op"].text(), json["value"].number()};
}

Plan::Example read_planned_example(const JsonView& json) {
  json.allow_only({"method", "arguments"});
  return {json["method"].text(), nlohmann::json(json["arguments"].raw()).dump()};  // With its keys sorted.
}

Plan::Node read_node(const JsonView& json) {
  Plan::Node node;
  Fields fields(json);
  fields.require("name", node.name, &JsonView::text);
  fields.read("time", node.time, &JsonView::number);
  fields.read("wait", node.wait, &JsonView::number);
  fields.read("weight_bytes", node.weight_bytes, &JsonView::count);
  fields.read("output_bytes", node.output_bytes, &JsonView::count);
  fields.read("memory_bytes", node.memory_bytes, &JsonView::count);
  fields.read("bound", node.bound, &JsonView::count);
  fields.read("unsupported_on", node.unsupported_on, &JsonView::texts);
  fields.read("measured", node.measured, [](const JsonView& times) { return times.entries(&JsonView::number); });
  fields.finish();
  return node;
}

/// Gives a device's name the spelling that `devices` has, if it differs from one only in letter case and spaces.
void respell(const std::vector<Plan::Device>& devices, std::string& name) {
  if (std::ranges::count(devices, name, &Plan::Device::name) == 0) {
    const auto found = std::ranges::find(devices, lower_case(trimmed(name)),
                                         [](const Plan::Device& each) { return lower_case(each.name); });
    if (found != devices.end()) {
      name = found->name;
    }
  }
}

template <class Items, class Write>
Json array_of(const Items& items, const Write& write) {
  Json list = Json::array();
  std::ranges::transform(items, std::back_inserter(list), write);
  return list;
}

Json write_device(const Plan::Device& device) {
  Json json{{"name", device.name},
            {"device", device.device},
            {"cores", device.cores},
            {"rank", device.rank},
            {"memory", device.memory ? Json(*device.memory) : Json()},
            {"reserve", device.reserve},
            {"weight_bytes", device.weight_bytes},
            {"workspace_bytes", device.workspace_bytes},
            {"branch_bytes", device.branch_bytes},
            {"waiting_bytes", device.waiting_bytes},
            {"peak_bytes", device.peak_bytes}};
  for (const auto& [key, bytes] :
       {std::pair("cache_bytes", device.cache_bytes), std::pair("segment_bytes", device.segment_bytes),
        std::pair("streamed_bytes", device.streamed_bytes), std::pair("file_bytes", device.file_bytes)}) {
    if (bytes > 0) {
      json[key] = bytes;
    }
  }
  const auto add = [&](const char* key, const auto& value) {
    if (value) {
      json[key] = *value;
    }
  };
  add("flops", device.flops);
  add("bandwidth", device.bandwidth);
  add("asynchronous", device.asynchronous);
  add("like_cuda", device.like_cuda);
  add("segments", device.segments);
  return json;
}

Json write_transfer(const Plan::Transfer& transfer) {
  Json json{{"value", transfer.value},
            {"from", transfer.from},
            {"to", transfer.to},
            {"bytes", transfer.bytes},
            {"time", transfer.time}};
  if (transfer.early) {
    json["early"] = true;
  }
  return json;
}

Json write_sizing(const Plan::Sizing& sizing) {
  Json json{{"method", sizing.method}, {"nodes", sizing.nodes}};
  if (sizing.calls > 0) {
    json["calls"] = sizing.calls;
  }
  return json;
}

Json write_stage(const Plan::Stage& stage) {
  return {{"name", stage.name},
          {"device", stage.device},
          {"logical_device_ids", stage.logical_device_ids},
          {"size_bytes", stage.size_bytes},
          {"start", stage.start},
          {"time", stage.time},
          {"after", stage.after},
          {"inputs", stage.inputs},
          {"outputs", stage.outputs},
          {"nodes", stage.nodes}};
}

Json write_node(const Plan::Node& node) {
  Json json{{"name", node.name},
            {"time", node.time},
            {"weight_bytes", node.weight_bytes},
            {"output_bytes", node.output_bytes},
            {"memory_bytes", node.memory_bytes}};
  if (node.wait > 0) {
    json["wait"] = node.wait;
  }
  if (node.bound) {
    json["bound"] = *node.bound;
  }
  if (!node.unsupported_on.empty()) {
    json["unsupported_on"] = node.unsupported_on;
  }
  if (!node.measured.empty()) {
    json["measured"] = node.measured;
  }
  return json;
}

}  // namespace

std::string Plan::to_json() const {
  std::vector<std::pair<std::string, Json>> keys;
  const auto add = [&](const char* key, Json value) { keys.emplace_back(key, std::move(value)); };
  add("format", kFormat);
  add("fingerprint", fingerprint);
  if (!constants.empty()) {
    add("constants", constants);
  }
  add("checksum", checksum);
  add("strategy", strategy);
  add("objective", {{"name", objective.name}, {"value", objective.value}, {"lower_bound", objective.lower_bound}});
  add("devices", array_of(devices, write_device));
  add("modules", object_of({modules.begin(), modules.end()}));
  if (!homes.empty()) {
    add("homes", object_of({homes.begin(), homes.end()}));
    add("refetch", refetch);
  }
  add("memory_model", memory_model);
  add("time_model", time_model);
  add("methods", methods);
  add("caller", caller);
  add("move_random_ops", move_random_ops);
  add("in_flight", in_flight);
  if (!limits.empty()) {
    add("limits", limits);
  }
  if (!bounds.empty()) {
    add("bounds", bounds);
  }
  if (!frequency.empty()) {
    add("frequency", frequency);
  }
  if (!cache.empty() || donate || !cache_tensors.empty()) {
    add("cache", cache);
    add("donate", donate);
    add("cache_tensors", array_of(cache_tensors, [](const CacheTensor& each) -> Json {
          return {{"name", each.name}, {"device", each.device}, {"bytes", each.bytes}};
        }));
  }
  add("examples", array_of(examples, [](const Example& each) -> Json {
        return {{"method", each.method}, {"arguments", parse_json(each.arguments, "example")}};
      }));
  add("sizing", write_sizing(sizing));
  add("advice", array_of(advice, [](const Advice& each) -> Json {
        return {{"device", each.device}, {"more_bytes", each.more_bytes}, {"op", each.op}, {"value", each.value}};
      }));
  add("stages", array_of(stages, write_stage));
  add("transfers", array_of(transfers, write_transfer));
  if (!fetches.empty()) {
    add("fetches", array_of(fetches, [](const Fetch& each) -> Json {
          return {
              {"node", each.node}, {"starts_before", each.starts_before}, {"bytes", each.bytes}, {"time", each.time}};
        }));
  }
  add("links", array_of(links, json_of));
  add("regions",
      array_of(regions, [](const Region& each) -> Json { return {{"node", each.node}, {"blocks", each.blocks}}; }));
  add("reasons",
      array_of(reasons, [](const Reason& each) -> Json { return {{"why", each.why}, {"nodes", each.nodes}}; }));
  add("groups", array_of(groups, [](const FusedGroup& each) -> Json {
        return {{"name", each.name}, {"bytes_saved", each.bytes_saved}, {"nodes", each.nodes}};
      }));
  if (!cuts.empty()) {
    add("cuts", write_cuts(cuts));
  }
  add("nodes", array_of(nodes, write_node));
  return format_json(object_of(std::move(keys)),
                     {"cache_tensors", "examples", "advice", "transfers", "fetches", "links", "regions", "nodes"});
}

Plan Plan::from_json(std::string_view text) {
  const Json document = parse_json(text, "plan");
  const JsonView json(document, "plan");
  check_format(json, "plan");
  if (!json.find("stages") && (!json.find("format") || json.find("inputs"))) {
    fail("this is no plan: it lacks the key 'stages'\n  make one with cleave plan -o");
  }
  Plan plan;
  std::int64_t format = 0;
  Fields fields(json);
  fields.require("format", format, &JsonView::count);
  fields.require("fingerprint", plan.fingerprint, &JsonView::word);
  fields.read("constants", plan.constants, &JsonView::word);
  fields.read("checksum", plan.checksum, &JsonView::word);
  fields.require("strategy", plan.strategy, &JsonView::text);
  fields.require("objective", plan.objective, read_objective);
  fields.require("devices", plan.devices, list_of(read_planned_device));
  fields.read("modules", plan.modules, [](const JsonView& entries) { return entries.pairs(&JsonView::text); });
  fields.read("homes", plan.homes, [](const JsonView& entries) { return entries.entries(&JsonView::text); });
  fields.read("refetch", plan.refetch, &JsonView::flag);
  fields.read("memory_model", plan.memory_model, &JsonView::word);
  fields.read("time_model", plan.time_model, &JsonView::word);
  fields.require("methods", plan.methods, &JsonView::texts);
  fields.require("caller", plan.caller, device_text);
  fields.read("move_random_ops", plan.move_random_ops, &JsonView::flag);
  fields.read("in_flight", plan.in_flight, &JsonView::count);
  const auto counts = [](const JsonView& each) { return each.entries(&JsonView::count); };
  fields.read("limits", plan.limits, counts);
  fields.read("bounds", plan.bounds, counts);
  fields.read("frequency", plan.frequency, [](const JsonView& each) { return each.entries(&JsonView::number); });
  fields.read("cache", plan.cache, counts);
  fields.read("donate", plan.donate, &JsonView::flag);
  fields.read("cache_tensors", plan.cache_tensors, list_of(read_cache_tensor));
  fields.read("examples", plan.examples, list_of(read_planned_example));
  fields.read("sizing", plan.sizing, read_sizing);
  fields.read("advice", plan.advice, list_of(read_advice));
  fields.require("stages", plan.stages, list_of(read_stage));
  fields.read("transfers", plan.transfers, list_of(read_transfer));
  fields.read("fetches", plan.fetches, list_of(read_fetch));
  fields.read("links", plan.links, list_of(read_link));
  fields.read("regions", plan.regions, list_of(read_region));
  fields.read("reasons", plan.reasons, list_of(read_reason));
  fields.read("groups", plan.groups, list_of(read_group));
  fields.read("cuts", plan.cuts, read_cuts);
  fields.read("nodes", plan.nodes, list_of(read_node));
  fields.finish();
  for (Stage& stage : plan.stages) {
    respell(plan.devices, stage.device);
  }
  for (auto& entry : plan.modules) {
    respell(plan.devices, entry.second);
  }
  for (auto& entry : plan.homes) {
    entry.second = lower_case(trimmed(entry.second)) == kDisk ? std::string(kDisk) : entry.second;
    respell(plan.devices, entry.second);
  }
  return plan;
}

}  // namespace cleave
