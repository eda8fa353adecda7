#include "io/config_json.h"

#include <ATen/core/functional.h>

#include <functional>

#include "core/fail.h"
#include "io/files.h"
#include "io/inputs.h"
#include "io/json.h"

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
  fields.finish();
  device.device = json["device"].text();
  return device;
}

std::map<std::string, std::string> read_pins(const JsonView& json) {
  std::map<std::string, std::string> pins;
  for (const std::string& target : json.keys()) {
    pins[target] = json[target].text();
  }
  return pins;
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
  fields.read("pin", config.pin, read_pins);
  fields.read("keep_together", config.keep_together, &JsonView::texts);
  fields.read("require_full_support", config.require_full_support, &JsonView::flag);
  fields.read("stage_prefix", config.stage_prefix, &JsonView::text);
  fields.read("allows_single_node_partition", config.allows_single_node_partition, &JsonView::flag);
  fields.read("non_compute_ops", config.non_compute_ops, &JsonView::texts);
  fields.read("allowed_single_node_partition_ops", config.allowed_single_node_partition_ops, &JsonView::texts);
  fields.read("remove_bookend_non_compute_ops", config.remove_bookend_non_compute_ops, &JsonView::flag);
  fields.read("min_block_size", config.min_block_size, &JsonView::count);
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
