#include "cli/request.h"

#include <ATen/core/grad_mode.h>
#include <fmt/ranges.h>

#include "api/storage.h"
#include "archive/module_file.h"
#include "frontend/binding.h"
#include "frontend/config.h"
#include "frontend/examples.h"
#include "frontend/inputs.h"
#include "frontend/machine.h"
#include "graph/devices.h"
#include "ir/inline_calls.h"
#include "plan/profile_json.h"
#include "support/fail.h"
#include "support/files.h"
#include "support/text.h"
#include "transform/pipeline/execution_plan.h"
#include "transform/split/relocate.h"

namespace cleave::cli {
namespace {

/// The file's config, with the flags over it.
Config config_for(const Options& options) {
  Config config = options.config.empty() ? Config() : read_config(options.config);
  const auto override = [](auto& key, const auto& flag) {
    if (!flag.empty()) {
      key = flag;
    }
  };
  override(config.devices, c10::fmap(options.devices, parse_device));
  if (!options.device_map.empty()) {
    read_accelerate_file(options.device_map, config);
  }
  for (const std::string& limit : options.max_memory) {
    const std::size_t equals = limit.find('=');
    if (equals == std::string::npos) {
      fail("--max-memory {} names no device\n  write DEVICE=SIZE, such as --max-memory 0=8GiB,cpu=32GiB", limit);
    }
    config.max_memory[limit.substr(0, equals)] = parse_bytes(limit.substr(equals + 1));
  }
  config = with_devices_listed(std::move(config));
  for (Device& device : config.devices) {
    if (canonical_device(device.device) != "cpu") {
      override(device.supported_ops, options.supported_ops);
      override(device.unsupported_ops, options.unsupported_ops);
      if (!options.reserve.empty()) {
        device.reserve = parse_bytes(options.reserve);
      }
    }
  }
  for (const std::string& bound : options.bounds) {
    const std::size_t equals = std::min(bound.rfind('='), bound.size());
    const std::int64_t count =
        parse_integer(trimmed(std::string_view(bound).substr(std::min(equals + 1, bound.size())))).value_or(-1);
    if (count < 0) {
      fail("--bounds {} gives no count\n  write NODE=COUNT, such as --bounds {}=1000", bound, bound.substr(0, equals));
    }
    config.bounds[bound.substr(0, equals)] = count;
  }
  for (const std::string& pin : options.pin) {
    const std::size_t equals = pin.rfind('=');
    if (equals == std::string::npos) {
      fail("--pin {} names no device\n  write MODULE=DEVICE, such as --pin {}=cpu", pin, pin);
    }
    config.pin[pin.substr(0, equals)] = pin.substr(equals + 1);
  }
  if (!options.profile.empty()) {
    config.profile = read_profile_file(options.profile);
  }
  for_each_key(
      [&](const Key& key, auto& field, const auto& flag) {
        if (options.given.contains(key.name)) {
          field = flag;
        }
      },
      config, options.keys);
  return config;
}

Inputs random_example(const jit::Module& module, const std::string& method, const std::vector<std::string>& shapes) {
  if (shapes.empty()) {
    return example_or_default(module, method, {});
  }
  Inputs inputs = make_inputs(shapes);
  const std::vector<c10::Argument>& arguments = find_method(module, method).function().getSchema().arguments();
  for (std::size_t i = 0; i < inputs.size() && i + 1 < arguments.size(); ++i) {
    if (*arguments[i + 1].type() == *c10::ListType::ofTensors()) {
      inputs[i] = c10::List<at::Tensor>({inputs[i].toTensor()});
    }
  }
  return inputs;
}

}  // namespace

std::string signature_of(const jit::Method& method) {
  const c10::FunctionSchema& schema = method.function().getSchema();
  const auto arguments = c10::fmap(c10::ArrayRef(schema.arguments()).slice(1), [](const c10::Argument& argument) {
    return fmt::format("{}: {}", argument.name(), argument.type()->annotation_str());
  });
  return fmt::format("{}({}) -> {}", method.name(), fmt::join(arguments, ", "),
                     schema.returns()[0].type()->annotation_str());
}

bool has_example(const Options& options) {
  return !options.input.empty() || !options.inputs.empty();
}

std::vector<Method> examples_for(const jit::Module& module, const Options& options) {
  if (!options.inputs.empty()) {
    return c10::fmap(options.inputs,
                     [&](const std::string& file) { return Method{options.method, read_inputs(file)}; });
  }
  std::vector<Method> examples{{options.method, random_example(module, options.method, options.input)}};
  const auto count = std::max<std::ptrdiff_t>(std::ssize(options.input), 1);
  if (std::ssize(options.also_input) % count != 0) {
    fail("an example has {} --input, and there are {} --also-input\n  give {} of those for each further example", count,
         options.also_input.size(), count);
  }
  for (auto next = options.also_input.begin(); next != options.also_input.end(); next += count) {
    examples.push_back({options.method, random_example(module, options.method, {next, next + count})});
  }
  return examples;
}

Inputs example_for(const jit::Module& module, const Options& options) {
  return examples_for(module, options).front().example;
}

Config request_for(const jit::Module& module, const Options& options) {
  Config config = config_for(options);
  if (has_example(options) || config.methods.empty()) {
    const std::vector<Method> examples = examples_for(module, options);
    std::erase_if(config.methods, [&](const Method& method) { return method.name == options.method; });
    config.methods.insert(config.methods.begin(), examples.begin(), examples.end());
  }
  if (config.shard == "auto" && (!options.export_device_map.empty() || names_exported_file(options.output))) {
    config.shard = "off";  // Neither file can hold a cut.
  }
  return config;
}

void protect_inputs(const Options& options, const std::string& replaceable) {
  namespace fs = std::filesystem;
  std::vector<std::pair<std::string, std::string>> taken{{"the model", options.model},
                                                         {"the plan", options.plan},
                                                         {"the config", options.config},
                                                         {"the profile", options.profile},
                                                         {"the device map", options.device_map}};
  for (const std::string& path : options.inputs) {
    taken.emplace_back("the inputs", path);
  }
  for (const auto& [flag, path] :
       {std::pair("-o", options.output), std::pair("--report", options.report), std::pair("--dot", options.dot),
        std::pair("--trace", options.trace), std::pair("--export-device-map", options.export_device_map)}) {
    for (const auto& [what, other] : taken) {
      std::error_code ignored;
      const bool may_replace = std::string_view(flag) == "-o" && other == replaceable;
      if (!path.empty() && !may_replace && (path == other || fs::equivalent(path, other, ignored))) {
        fail("{} would overwrite {} {}\n  name another file", flag, what, other);
      }
    }
    taken.emplace_back(fmt::format("the output of {},", flag), path);
    if (!path.empty()) {
      AtomicFile(path).check();  // A bad path fails before any other output has replaced a file.
    }
  }
}

Plan read_plan(const std::string& path) {
  if (!is_archive(path)) {
    return parse_file(path, "plan", Plan::from_json);
  }
  std::optional<Plan> plan = plan_of(load_mapped(path));
  if (!plan) {
    fail("{} is a model that is not split, so it has no plan\n  make one with cleave plan", path);
  }
  return *std::move(plan);
}

Plan plan_for(const jit::Module& module, const Options& options) {
  if (options.plan.empty()) {
    return cleave::plan(module, {}, request_for(module, options));
  }
  const bool gives_example = has_example(options) && options.method == "forward";
  return revise(module, read_plan(options.plan), gives_example ? example_for(module, options) : Inputs());
}

jit::Module load_to_run(const std::string& path, const Options& options) {
  if (!options.map_location.empty()) {
    return load(path, to_torch_device(options.map_location));
  }
  jit::Module module = load(path);
  if (const std::optional<Plan> plan = plan_of(module)) {
    cap_simulated_devices(*plan, module.attr(kRankAttribute, c10::IValue()).toOptional<std::int64_t>());
  }
  return module;
}

void cap_simulated_devices(const Plan& plan, std::optional<std::int64_t> rank) {
  for (const Plan::Device& planned : plan.devices) {
    if (const c10::Device device = to_torch_device(planned.device);
        is_simulated(device) && planned.rank == rank.value_or(planned.rank)) {
      set_simulated_memory(device, planned.memory);
    }
  }
}

c10::IValue call(const jit::Module& module, const std::string& method, const Inputs& inputs, const std::string& label) {
  const at::AutoGradMode grad_mode(takes_gradients(module, method));
  Inputs arguments = bind_example(module, method, inputs);
  try {
    return module.get_method(method).function()(std::move(arguments));
  } catch (const std::exception& error) {
    const std::string cause = root_cause(error.what());
    fail("{} fails on {}: {}\n  {}", label, describe(c10::ivalue::Tuple::create(inputs)), cause,
         says_out_of_memory(cause)
             ? "a plan holds no inputs larger than its example; plan with the largest inputs that the model will get"
             : "give inputs with shapes and dtypes that the model takes");
  }
}

}  // namespace cleave::cli
