#include "cli/request.h"

#include <ATen/core/grad_mode.h>
#include <fmt/ranges.h>

#include "analysis/sizing.h"
#include "api/machine.h"
#include "core/devices.h"
#include "core/fail.h"
#include "core/text.h"
#include "io/config_json.h"
#include "io/files.h"
#include "io/inputs.h"
#include "io/profile_json.h"
#include "runtime/course.h"
#include "transform/relocate.h"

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
  for (Device& device : config.devices) {
    if (canonical_device(device.device) != "cpu") {
      override(device.supported_ops, options.supported_ops);
      override(device.unsupported_ops, options.unsupported_ops);
    }
  }
  for (const std::string& pin : options.pin) {
    const std::size_t equals = pin.rfind('=');
    if (equals == std::string::npos) {
      fail("--pin {} names no device\n  write MODULE=DEVICE, such as --pin {}=cpu", pin, pin);
    }
    config.pin[pin.substr(0, equals)] = pin.substr(equals + 1);
  }
  override(config.strategy, options.strategy);
  override(config.objective, options.objective);
  override(config.memory_model, options.memory_model);
  override(config.time_model, options.time_model);
  if (!options.profile.empty()) {
    config.profile = read_profile_file(options.profile);
  }
  config.saturate_host |= options.saturate_host;
  override(config.keep_together, options.keep_together);
  override(config.stage_prefix, options.stage_prefix);
  override(config.non_compute_ops, options.non_compute_ops);
  override(config.allowed_single_node_partition_ops, options.allowed_single_node_partition_ops);
  config.in_flight = options.in_flight > 0 ? options.in_flight : config.in_flight;
  config.fuse |= options.fuse;
  config.move_random_ops |= options.move_random_ops;
  config.require_full_support |= options.require_full_support;
  config.allows_single_node_partition |= options.allows_single_node_partition;
  config.remove_bookend_non_compute_ops |= options.remove_bookend_non_compute_ops;
  config.min_block_size = options.min_block_size > 0 ? options.min_block_size : config.min_block_size;
  return config;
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

Inputs example_for(const jit::Module& module, const Options& options) {
  if (!options.inputs.empty()) {
    return read_inputs(options.inputs);
  }
  Inputs inputs = make_inputs(options.input);
  const std::vector<c10::Argument>& arguments = find_method(module, options.method).function().getSchema().arguments();
  for (std::size_t i = 0; i < inputs.size() && i + 1 < arguments.size(); ++i) {
    if (*arguments[i + 1].type() == *c10::ListType::ofTensors()) {
      inputs[i] = c10::List<at::Tensor>({inputs[i].toTensor()});
    }
  }
  return inputs;
}

Config request_for(const jit::Module& module, const Options& options) {
  Config config = config_for(options);
  if (has_example(options) || config.methods.empty()) {
    std::erase_if(config.methods, [&](const Method& method) { return method.name == options.method; });
    config.methods.insert(config.methods.begin(), {options.method, example_for(module, options)});
  }
  return config;
}

void protect_model(const Options& options, std::string_view what) {
  std::error_code ignored;
  if (std::filesystem::equivalent(options.model, options.output, ignored)) {
    fail("the {} would overwrite the model {}\n  name another file with -o", what, options.model);
  }
}

Plan plan_for(const jit::Module& module, const Options& options) {
  if (!options.plan.empty()) {
    const std::string text = read_file(options.plan, "plan");
    try {
      return Plan::from_json(text);
    } catch (const Error& error) {
      fail("{}: {}", options.plan, error.what());
    }
  }
  return cleave::plan(module, {}, request_for(module, options));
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
  const at::NoGradGuard no_grad;
  Inputs arguments = bind_example(module, method, inputs);
  try {
    return module.get_method(method).function()(std::move(arguments));
  } catch (const std::exception& error) {
    const std::string cause = root_cause(error.what());
    fail("{} fails on {}: {}\n  {}", label, describe(c10::ivalue::Tuple::create(inputs)), cause,
         cause.find("out of memory") == std::string::npos ? "give inputs with shapes and dtypes that the model takes"
                                                          : "plan with the largest inputs that the model will get");
  }
}

}  // namespace cleave::cli
