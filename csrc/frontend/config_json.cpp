#include "frontend/config_json.h"

#include <charconv>

#include "frontend/inputs.h"
#include "graph/device_text.h"
#include "plan/profile_json.h"
#include "support/fail.h"
#include "support/files.h"
#include "support/text.h"

namespace cleave {
namespace {

Device read_device(const JsonView& json) {
  if (json.is_text()) {
    return parse_device(json.text());
  }
  Device device;
  Fields fields(json);
  fields.require("device", device.device, &JsonView::text);
  fields.read("name", device.name, &JsonView::text);
  fields.read("memory", device.memory, &JsonView::bytes);
  fields.read("reserve", device.reserve, &JsonView::bytes);
  fields.read("supported_ops", device.supported_ops, &JsonView::texts);
  fields.read("unsupported_ops", device.unsupported_ops, &JsonView::texts);
  fields.read("dtypes", device.dtypes, &JsonView::texts);
  fields.read("max_dims", device.max_dims, &JsonView::count);
  fields.read("max_tensor_bytes", device.max_tensor_bytes, &JsonView::bytes);
  fields.read("flops", device.flops, &JsonView::number);
  fields.read("bandwidth", device.bandwidth, &JsonView::number);
  fields.read("times", device.times, [](const JsonView& times) { return times.entries(&JsonView::number); });
  fields.read("asynchronous", device.asynchronous, &JsonView::flag);
  fields.read("cores", device.cores,
              [](const JsonView& cores) { return cores.is_text() ? parse_cores(cores.text()) : cores.counts(); });
  fields.read("rank", device.rank, &JsonView::count);
  fields.finish();
  return device;
}

std::map<std::int64_t, std::vector<std::int64_t>> read_partition_devices(const JsonView& json) {
  std::map<std::int64_t, std::vector<std::int64_t>> result;
  for (const auto& [key, ids] : json.entries(&JsonView::counts)) {
    std::int64_t partition = 0;
    const auto [rest, error] = std::from_chars(key.data(), key.data() + key.size(), partition);
    if (error != std::errc() || rest != key.data() + key.size()) {
      fail("partition_to_devices has the key '{}'\n  its keys are the numbers of partitions, such as \"0\"", key);
    }
    result[partition] = ids;
  }
  return result;
}

Inputs read_example(const JsonView& json, const std::filesystem::path& folder) {
  json.allow_only({"input", "inputs"});
  if (const auto file = json.find("inputs")) {
    return read_inputs(folder / file->text());
  }
  const auto shapes = json.find("input");
  return shapes ? make_inputs(shapes->texts()) : Inputs();
}

std::vector<Method> read_methods(const JsonView& json, const std::filesystem::path& folder) {
  std::vector<Method> methods;
  for (const std::string& name : json.keys()) {
    const JsonView examples = json[name];
    for (const JsonView& example : examples.raw().is_array() ? examples.items() : std::vector{examples}) {
      methods.push_back({name, read_example(example, folder)});
    }
  }
  return methods;
}

std::map<std::string, std::string> read_device_map(const JsonView& json) {
  return json.entries([](const JsonView& to) { return to.is_text() ? to.text() : std::to_string(to.count()); });
}

std::map<std::string, Bytes> read_max_memory(const JsonView& json) {
  return json.entries([](const JsonView& size) {
    const std::string text = size.is_text() ? std::string(trimmed(size.text())) : "";
    if (text.ends_with('b') && !lower_case(text).ends_with("ib")) {
      fail("{} is '{}', which accelerate reads as bits\n  write it with a capital B, for bytes", size.place(), text);
    }
    return size.bytes();
  });
}

}  // namespace

Config parse_config(std::string_view text, const std::filesystem::path& folder) {
  const Json document = parse_json(text, "config");
  Config config;
  check_format({document, "config"}, "config");
  Fields fields({document, "config"});
  std::int64_t format = 0;
  fields.read("format", format, &JsonView::count);
  fields.read("devices", config.devices, list_of(read_device));
  fields.read("strategy", config.strategy, &JsonView::word);
  fields.read("objective", config.objective, &JsonView::word);
  fields.read("methods", config.methods, [&](const JsonView& methods) { return read_methods(methods, folder); });
  fields.read("move_random_ops", config.move_random_ops, &JsonView::flag);
  fields.read("pin", config.pin, [](const JsonView& pins) { return pins.entries(&JsonView::text); });
  fields.read("keep_together", config.keep_together, &JsonView::texts);
  fields.read("require_full_support", config.require_full_support, &JsonView::flag);
  fields.read("stage_prefix", config.stage_prefix, &JsonView::text);
  fields.read("fuse", config.fuse, &JsonView::flag);
  fields.read("in_flight", config.in_flight, &JsonView::count);
  fields.read("advise", config.advise, &JsonView::flag);
  fields.read("device_map", config.device_map, read_device_map);
  fields.read("max_memory", config.max_memory, read_max_memory);
  fields.read("allows_single_node_partition", config.allows_single_node_partition, &JsonView::flag);
  fields.read("non_compute_ops", config.non_compute_ops, &JsonView::texts);
  fields.read("allowed_single_node_partition_ops", config.allowed_single_node_partition_ops, &JsonView::texts);
  fields.read("remove_bookend_non_compute_ops", config.remove_bookend_non_compute_ops, &JsonView::flag);
  fields.read("min_block_size", config.min_block_size, &JsonView::count);
  fields.read("profile", config.profile, [&](const JsonView& profile) {
    return profile.is_text() ? read_profile_file(folder / profile.text()) : read_profile(profile);
  });
  fields.read("links", config.links, list_of(read_link));
  fields.read("memory_model", config.memory_model, &JsonView::word);
  fields.read("time_model", config.time_model, &JsonView::word);
  fields.read("saturate_host", config.saturate_host, &JsonView::flag);
  fields.read("node_to_partition", config.node_to_partition,
              [](const JsonView& nodes) { return nodes.entries(&JsonView::count); });
  fields.read("partition_to_devices", config.partition_to_devices, read_partition_devices);
  fields.read("strict", config.strict, &JsonView::flag);
  fields.read("verbose", config.verbose, &JsonView::flag);
  fields.finish();
  return config;
}

Config read_config(const std::filesystem::path& path) {
  const std::string ending = lower_case(path.extension().string());
  const std::string_view format = ending == ".toml" ? "TOML" : ending == ".yaml" || ending == ".yml" ? "YAML" : "";
  return parse_file(path, "config", [&](std::string_view text) {
    if (!format.empty() && !Json::accept(text, /*ignore_comments=*/true)) {
      fail(
          "the config is {}, and Cleave reads JSON\n  write the same keys as JSON, such as {{\"devices\": "
          "[\"cuda:0=8GiB\", \"cpu\"]}}",
          format);
    }
    return parse_config(text, path.parent_path());
  });
}

void read_accelerate_file(const std::filesystem::path& path, Config& config) {
  parse_file(path, "device map", [&](std::string_view text) {
    const Json document = parse_json(text, "device_map");
    const JsonView json(document, "device_map");
    const std::optional<JsonView> inner = json.find("device_map");
    if (!inner || !inner->raw().is_object()) {
      config.device_map = read_device_map(json);
      return;
    }
    Fields fields(json);
    fields.read("device_map", config.device_map, read_device_map);
    fields.read("max_memory", config.max_memory, read_max_memory);
    fields.finish();
  });
}

}  // namespace cleave
