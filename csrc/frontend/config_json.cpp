#include <charconv>
#include <concepts>

#include "frontend/config.h"
#include "frontend/inputs.h"
#include "graph/devices.h"
#include "graph/options.h"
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
  fields.read("like_cuda", device.like_cuda, &JsonView::flag);
  fields.read("segments", device.segments, &JsonView::flag);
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

/// Reads a key's value as its field's type says.
template <class Field>
Field read_key(const JsonView& json, Syntax syntax, const std::filesystem::path& folder) {
  if constexpr (std::same_as<Field, bool>) {
    return json.flag();
  } else if constexpr (std::same_as<Field, std::int64_t>) {
    return json.count();
  } else if constexpr (std::same_as<Field, std::string>) {
    return syntax == Syntax::kWord ? json.word() : json.text();
  } else if constexpr (std::same_as<Field, std::vector<std::string>>) {
    return json.texts();
  } else if constexpr (std::same_as<Field, std::map<std::string, std::string>>) {
    return syntax == Syntax::kAccelerate ? read_device_map(json) : json.entries(&JsonView::text);
  } else if constexpr (std::same_as<Field, std::map<std::string, std::int64_t>>) {
    return syntax == Syntax::kAccelerate ? read_max_memory(json) : json.entries(&JsonView::count);
  } else if constexpr (std::same_as<Field, std::map<std::string, double>>) {
    return json.entries(&JsonView::number);
  } else if constexpr (std::same_as<Field, std::vector<Device>>) {
    return list_of(read_device)(json);
  } else if constexpr (std::same_as<Field, std::vector<Link>>) {
    return list_of(read_link)(json);
  } else if constexpr (std::same_as<Field, std::optional<Profile>>) {
    return json.is_text() ? read_profile_file(folder / json.text()) : read_profile(json);
  } else {
    return read_partition_devices(json);
  }
}

}  // namespace

Config parse_config(std::string_view text, const std::filesystem::path& folder) {
  const Json document = parse_json(text, "config");
  Config config;
  check_format({document, "config"}, "config");
  Fields fields({document, "config"});
  std::int64_t format = 0;
  fields.read("format", format, &JsonView::count);
  fields.read("methods", config.methods, [&](const JsonView& methods) { return read_methods(methods, folder); });
  for_each_key(
      [&]<class Field>(const Key& key, Field& field) {
        fields.read(std::string(key.name), field,
                    [&](const JsonView& json) { return read_key<Field>(json, key.syntax, folder); });
      },
      config);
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
