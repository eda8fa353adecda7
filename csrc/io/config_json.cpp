#include "io/config_json.h"

#include "core/fail.h"
#include "io/files.h"
#include "io/inputs.h"
#include "io/json.h"

namespace cleave {
namespace {

Device read_device(const JsonView& json) {
  if (json.is_text()) {
    return parse_device(json.text());
  }
  json.allow_only({"device", "name", "memory", "reserve"});
  Device device{.device = json["device"].text()};
  if (const auto name = json.find("name")) {
    device.name = name->text();
  }
  if (const auto memory = json.find("memory")) {
    device.memory = memory->bytes();
  }
  if (const auto reserve = json.find("reserve")) {
    device.reserve = reserve->bytes();
  }
  return device;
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
  const JsonView json(document, "config");
  json.allow_only({"devices", "strategy", "objective", "methods", "move_random_ops", "strict", "verbose"});
  Config config;
  if (const auto devices = json.find("devices")) {
    for (const JsonView& device : devices->items()) {
      config.devices.push_back(read_device(device));
    }
  }
  if (const auto strategy = json.find("strategy")) {
    config.strategy = strategy->text();
  }
  if (const auto objective = json.find("objective")) {
    config.objective = objective->text();
  }
  if (const auto methods = json.find("methods")) {
    for (const std::string& name : methods->keys()) {
      config.methods.push_back({name, read_example((*methods)[name], folder)});
    }
  }
  const auto flag = [&](const std::string& key) {
    const std::optional<JsonView> value = json.find(key);
    return value && value->flag();
  };
  config.move_random_ops = flag("move_random_ops");
  config.strict = flag("strict");
  config.verbose = flag("verbose");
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
