#include <cleave/plan.h>

#include "core/fail.h"
#include "io/json.h"

namespace cleave {
namespace {

constexpr int kFormat = 1;

Plan::Device read_device(const JsonView& json) {
  const std::optional<JsonView> memory = json.find("memory");
  const std::optional<JsonView> waiting = json.find("waiting_bytes");
  const std::optional<JsonView> cores = json.find("cores");
  const std::optional<JsonView> rank = json.find("rank");
  return {json["name"].text(),
          json["device"].text(),
          memory ? std::optional(memory->bytes()) : std::nullopt,
          json["reserve"].bytes(),
          json["weight_bytes"].count(),
          json["workspace_bytes"].count(),
          json["branch_bytes"].count(),
          json["peak_bytes"].count(),
          waiting ? waiting->count() : 0,
          cores ? cores->counts() : std::vector<std::int64_t>(),
          rank ? rank->count() : 0};
}

Plan::Stage read_stage(const JsonView& json) {
  Plan::Stage stage{json["name"].text(), json["device"].text(), {}, json["size_bytes"].count(), json["nodes"].texts()};
  for (const JsonView& id : json["logical_device_ids"].items()) {
    stage.logical_device_ids.push_back(static_cast<int>(id.count()));
  }
  for (const auto& [key, list] :
       {std::pair("inputs", &stage.inputs), std::pair("outputs", &stage.outputs), std::pair("after", &stage.after)}) {
    if (const std::optional<JsonView> found = json.find(key)) {
      *list = found->texts();
    }
  }
  return stage;
}

}  // namespace

std::string Plan::to_json() const {
  Json json{
      {"format", kFormat},
      {"fingerprint", fingerprint},
      {"strategy", strategy},
      {"memory_model", memory_model},
      {"methods", methods},
      {"caller", caller},
      {"move_random_ops", move_random_ops},
      {"in_flight", in_flight},
      {"objective", {{"name", objective.name}, {"value", objective.value}, {"lower_bound", objective.lower_bound}}},
      {"sizing", {{"method", sizing.method}, {"nodes", sizing.nodes}}}};
  for (const char* key : {"devices", "stages", "regions", "transfers", "reasons", "groups"}) {
    json[key] = Json::array();
  }
  for (const Device& device : devices) {
    json["devices"].push_back({{"name", device.name},
                               {"device", device.device},
                               {"cores", device.cores},
                               {"rank", device.rank},
                               {"memory", device.memory ? Json(*device.memory) : Json()},
                               {"reserve", device.reserve},
                               {"weight_bytes", device.weight_bytes},
                               {"workspace_bytes", device.workspace_bytes},
                               {"branch_bytes", device.branch_bytes},
                               {"waiting_bytes", device.waiting_bytes},
                               {"peak_bytes", device.peak_bytes}});
  }
  for (const Stage& stage : stages) {
    json["stages"].push_back({{"name", stage.name},
                              {"device", stage.device},
                              {"logical_device_ids", stage.logical_device_ids},
                              {"size_bytes", stage.size_bytes},
                              {"after", stage.after},
                              {"inputs", stage.inputs},
                              {"outputs", stage.outputs},
                              {"nodes", stage.nodes}});
  }
  for (const Region& region : regions) {
    json["regions"].push_back({{"node", region.node}, {"blocks", region.blocks}});
  }
  for (const Transfer& transfer : transfers) {
    json["transfers"].push_back(
        {{"value", transfer.value}, {"from", transfer.from}, {"to", transfer.to}, {"bytes", transfer.bytes}});
  }
  for (const Reason& reason : reasons) {
    json["reasons"].push_back({{"why", reason.why}, {"nodes", reason.nodes}});
  }
  for (const FusedGroup& group : groups) {
    json["groups"].push_back({{"name", group.name}, {"bytes_saved", group.bytes_saved}, {"nodes", group.nodes}});
  }
  return format_json(json);
}

Plan Plan::from_json(std::string_view text) {
  const Json document = parse_json(text, "plan");
  const JsonView json(document, "plan");
  if (const std::int64_t format = json["format"].count(); format != kFormat) {
    fail("the plan has format {}, and this Cleave reads format {}\n  upgrade Cleave, or plan again", format, kFormat);
  }
  Plan plan;
  plan.fingerprint = json["fingerprint"].text();
  plan.strategy = json["strategy"].text();
  if (const std::optional<JsonView> model = json.find("memory_model")) {
    plan.memory_model = model->text();
  }
  plan.methods = json["methods"].texts();
  plan.caller = json["caller"].text();
  plan.move_random_ops = json["move_random_ops"].flag();
  if (const std::optional<JsonView> in_flight = json.find("in_flight")) {
    plan.in_flight = in_flight->count();
  }
  const JsonView objective = json["objective"];
  plan.objective = {objective["name"].text(), objective["value"].number(), objective["lower_bound"].number()};
  plan.sizing = {json["sizing"]["method"].text(), json["sizing"]["nodes"].texts()};
  for (const JsonView& device : json["devices"].items()) {
    plan.devices.push_back(read_device(device));
  }
  for (const JsonView& stage : json["stages"].items()) {
    plan.stages.push_back(read_stage(stage));
  }
  for (const JsonView& region : json["regions"].items()) {
    plan.regions.push_back({region["node"].text(), {}});
    for (const JsonView& block : region["blocks"].items()) {
      plan.regions.back().blocks.push_back(block.texts());
    }
  }
  for (const JsonView& transfer : json["transfers"].items()) {
    plan.transfers.push_back(
        {transfer["value"].text(), transfer["from"].text(), transfer["to"].text(), transfer["bytes"].count()});
  }
  for (const JsonView& reason : json["reasons"].items()) {
    plan.reasons.push_back({reason["why"].text(), reason["nodes"].texts()});
  }
  if (const std::optional<JsonView> groups = json.find("groups")) {
    for (const JsonView& group : groups->items()) {
      plan.groups.push_back({group["name"].text(), group["nodes"].texts(), group["bytes_saved"].count()});
    }
  }
  return plan;
}

}  // namespace cleave
