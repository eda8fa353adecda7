#include "io/config_json.h"

#include <ATen/core/functional.h>

#include <charconv>
#include <functional>

#include "core/fail.h"
#include "io/files.h"
#include "io/inputs.h"
#include "io/profile_json.h"

namespace cleave {
namespace {

/// Reads an object's keys into fields, and then refuses the keys that nobody asked for.
class Fields {
 public:
  explicit Fields(JsonView json) : json_(std::move(json)) {}

  template <class Field, class Read>
  void read(const std::string& key, Field& field, const Read& convert) {
    keys_.push_back(key);
    if (const std::optional<JsonView> value = json_.find(key)) {
      field = std::invoke(convert, *value);
    }
  }

  void finish() const { json_.allow_only(keys_); }

 private:
  JsonView json_;
  std::vector<std::string> keys_;
};

Device read_device(const JsonView& json) {
  if (json.is_text()) {
    return parse_device(json.text());
  }
  Device device;
  Fields fields(json);
  fields.read("device", device.device, &JsonView::text);
  fields.read("name", device.name, &JsonView::text);
  fields.read("memory", device.memory, &JsonView::bytes);
  fields.read("reserve", device.reserve, &JsonView::bytes);
  fields.read("supported_ops", device.supported_ops, &JsonView::texts);
  fields.read("unsupported_ops", device.unsupported_ops, &JsonView::texts);
  fields.read("dtypes", device.dtypes, &JsonView::texts);
  fields.read("max_rank", device.max_rank, &JsonView::count);
  fields.read("max_tensor_bytes", device.max_tensor_bytes, &JsonView::bytes);
  fields.read("flops", device.flops, &JsonView::number);
  fields.read("bandwidth", device.bandwidth, &JsonView::number);
  fields.read("times", device.times, [](const JsonView& times) { return times.entries(&JsonView::number); });
  fields.read("asynchronous", device.asynchronous, &JsonView::flag);
  fields.read("cores", device.cores,
              [](const JsonView& cores) { return cores.is_text() ? parse_cores(cores.text()) : cores.counts(); });
  fields.read("rank", device.rank, &JsonView::count);
  fields.finish();
  device.device = json["device"].text();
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

}  // namespace

Config parse_config(std::string_view text, const std::filesystem::path& folder) {
  const Json document = parse_json(text, "config");
  Config config;
  Fields fields({document, "config"});
  fields.read("devices", config.devices, [](const JsonView& list) { return c10::fmap(list.items(), read_device); });
  fields.read("strategy", config.strategy, &JsonView::text);
  fields.read("objective", config.objective, &JsonView::text);
  fields.read("methods", config.methods, [&](const JsonView& methods) {
    return c10::fmap(methods.keys(),
                     [&](const std::string& name) { return Method{name, read_example(methods[name], folder)}; });
  });
  fields.read("move_random_ops", config.move_random_ops, &JsonView::flag);
  fields.read("pin", config.pin, [](const JsonView& pins) { return pins.entries(&JsonView::text); });
  fields.read("keep_together", config.keep_together, &JsonView::texts);
  fields.read("require_full_support", config.require_full_support, &JsonView::flag);
  fields.read("stage_prefix", config.stage_prefix, &JsonView::text);
  fields.read("fuse", config.fuse, &JsonView::flag);
  fields.read("in_flight", config.in_flight, &JsonView::count);
  fields.read("allows_single_node_partition", config.allows_single_node_partition, &JsonView::flag);
  fields.read("non_compute_ops", config.non_compute_ops, &JsonView::texts);
  fields.read("allowed_single_node_partition_ops", config.allowed_single_node_partition_ops, &JsonView::texts);
  fields.read("remove_bookend_non_compute_ops", config.remove_bookend_non_compute_ops, &JsonView::flag);
  fields.read("min_block_size", config.min_block_size, &JsonView::count);
  fields.read("profile", config.profile, [&](const JsonView& profile) {
    return profile.is_text() ? read_profile_file(folder / profile.text()) : read_profile(profile);
  });
  fields.read("links", config.links, [](const JsonView& list) { return c10::fmap(list.items(), read_link); });
  fields.read("memory_model", config.memory_model, &JsonView::text);
  fields.read("time_model", config.time_model, &JsonView::text);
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
  const std::string text = read_file(path, "config");
  try {
    return parse_config(text, path.parent_path());
  } catch (const Error& error) {
    fail("{}: {}", path.string(), error.what());
  }
}

}  // namespace cleave
