#include <ATen/Context.h>

#include <algorithm>

#include "cli/compare.h"
#include "cli/reference.h"
#include "cli/request.h"
#include "frontend/config.h"
#include "frontend/machine.h"
#include "ir/values.h"
#include "support/fail.h"
#include "support/json.h"
#include "support/text.h"
#include "views/table.h"

namespace cleave::cli {
namespace {

/// The executor profiles a first call, optimises a second, and only then runs steadily.
constexpr int kCalls = 3;

torch::jit::Module split_to_check(const torch::jit::Module& original, const Options& options) {
  if (!options.split_model.empty()) {
    return load_to_run(options.split_model, options);
  }
  const Plan plan = plan_for(original, options);
  cap_simulated_devices(plan);
  return cleave::apply(original, plan);
}

std::vector<Method> methods_to_check(const torch::jit::Module& original, const Options& options) {
  std::vector<Method> methods = options.config.empty() ? std::vector<Method>() : read_config(options.config).methods;
  if (has_example(options) || methods.empty()) {
    methods = examples_for(original, options);
  }
  return methods;
}

/// Calls a method on a copy of its example. Returns the result, and the arguments as the call left them.
std::pair<c10::IValue, c10::IValue> observe(const torch::jit::Module& module, const Method& method, int seed,
                                            const std::string& label) {
  DeepCopy copy(
      [](const at::Tensor& tensor) { return tensor.detach().clone().set_requires_grad(tensor.requires_grad()); });
  const Inputs inputs = c10::fmap(method.example, [&](const c10::IValue& input) { return copy(input); });
  at::manual_seed(seed);
  return {call(module, method.name, inputs, label), c10::ivalue::Tuple::create(inputs)};
}

/// NaN counts as equal to NaN, so a result that has nothing else would equal that of any model.
void require_numbers(const c10::IValue& result, const Options& options) {
  for_each_tensor(result, [&](const at::Tensor& tensor) {
    if (is_plain(tensor) && tensor.numel() > 0 && tensor.isnan().all().item<bool>()) {
      fail(
          "nothing can be verified: the result {} of {} is all NaN on these inputs\n  give inputs that the model is "
          "meant for, with --inputs",
          describe(tensor), options.model);
    }
  });
}

}  // namespace

std::string verify(const Options& options) {
  const torch::jit::Module original = load(options.model, c10::kCPU);
  const torch::jit::Module split = split_to_check(original, options);
  const std::vector<Plan::Device> planned = plan_of(split).value_or(Plan()).devices;
  keep_on_host(original);
  // By default cuDNN rounds float32 to ten bits, which would pass for a fault of the split, or hide one.
  at::globalContext().setAllowTF32CuDNN(false);
  at::globalContext().setAllowTF32CuBLAS(false);
  const Tolerance tolerance{options.rtol, options.atol};

  double largest = 0;
  for (const Method& method : methods_to_check(original, options)) {
    for (int seed = 0; seed < kCalls; ++seed) {
      const auto expected = observe(original, method, seed, options.model);
      require_numbers(expected.first, options);
      const auto actual = observe(split, method, seed, "the split");
      largest = std::max({largest, compare(expected.first, actual.first, tolerance, "the result"),
                          compare(expected.second, actual.second, tolerance, "the arguments")});
    }
  }

  Json devices = Json::array();
  std::vector<std::vector<std::string>> rows{{"device", "planned peak", "measured peak"}};
  for (const Plan::Device& device : planned) {
    const c10::Device actual = to_torch_device(device.device);
    const std::optional<Bytes> measured =
        options.map_location.empty() && is_present(actual) ? peak_on(actual) : std::nullopt;
    if (!measured) {
      continue;
    }
    const Bytes used = *measured;
    Bytes allowed = 0;  // Two of the plan's devices may be one.
    for (const Plan::Device& each : planned) {
      allowed += each.device == device.device ? each.peak_bytes + each.reserve : 0;
    }
    if (used > allowed) {
      fail(
          "{} held {} at its peak, which is {} more than the plan and its reserve\n  plan with the largest inputs that "
          "the model will get, or give the device a larger reserve",
          device.name, format_bytes(used), format_bytes(used - allowed));
    }
    devices.push_back(
        {{"name", device.name}, {"planned_peak_bytes", device.peak_bytes}, {"measured_peak_bytes", used}});
    rows.push_back({device.name, format_bytes(device.peak_bytes), format_bytes(used)});
  }
  largest = std::max(largest, compare(original._ivalue(), split._ivalue(), tolerance, "the module"));

  if (options.json) {
    return format_json({{"calls", kCalls}, {"largest_difference", largest}, {"devices", devices}});
  }
  return (rows.size() > 1 ? format_table("lrr", rows) + "\n" : "") +
         fmt::format("the split equals the original on {} calls (largest difference {:.3g})\n", kCalls, largest);
}

}  // namespace cleave::cli
