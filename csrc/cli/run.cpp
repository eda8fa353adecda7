#include <fmt/format.h>
#include <torch/csrc/jit/serialization/pickle.h>

#include "api/pipeline.h"
#include "cli/request.h"
#include "ir/values.h"
#include "support/files.h"
#include "support/json.h"
#include "support/text.h"
#include "transform/pipeline/rank_shard.h"
#include "transform/split/relocate.h"

namespace cleave::cli {

namespace {

/// Runs this process's shard in a pipeline. Only rank 0 submits the example and gets a result.
std::optional<c10::IValue> run_on_ranks(const torch::jit::Module& shard, const Options& options) {
  Pipeline pipeline(shard, {.method = options.method, .timeout = options.timeout});
  std::future<c10::IValue> result =
      pipeline.rank() == 0 ? pipeline.submit(example_for(shard, options)) : std::future<c10::IValue>();
  pipeline.close();
  if (!options.trace.empty()) {
    write_file(file_of_rank(options.trace, pipeline.rank()), pipeline.trace());
  }
  return result.valid() ? std::optional(result.get()) : std::nullopt;
}

/// The executor profiles and optimises on the first calls, so only the later ones show the steady state.
void trace_here(const torch::jit::Module& split, const Options& options) {
  constexpr int kCalls = 5;
  Pipeline pipeline(split, {.method = options.method, .in_flight = 1, .timeout = options.timeout});
  for (int call = 0; call < kCalls; ++call) {
    pipeline.submit(example_for(split, options)).get();
  }
  pipeline.close();
  write_file(options.trace, pipeline.trace());
}

c10::IValue run_here(const torch::jit::Module& module, const Options& options) {
  Inputs inputs = example_for(module, options);
  if (!plan_of(module)) {  // A split takes inputs from anywhere; any other model wants them beside its weights.
    std::optional<c10::Device> device;
    for_each_tensor(module._ivalue(), [&](const at::Tensor& weight) { device = device.value_or(weight.device()); });
    DeepCopy move([&](const at::Tensor& tensor) { return tensor.to(device.value_or(c10::kCPU)); });
    inputs = c10::fmap(inputs, [&](const c10::IValue& input) { return move(input); });
  }
  return call(module, options.method, inputs, options.model);
}

}  // namespace

std::string run(const Options& options) {
  protect_inputs(options);
  const torch::jit::Module module = load_to_run(own_file(options.model), options);
  for_each_tensor(module._ivalue(), require_data);
  const std::optional<c10::IValue> on_device =
      module.hasattr(kRankAttribute) ? run_on_ranks(module, options) : std::optional(run_here(module, options));
  if (!on_device) {
    return "";
  }
  const c10::IValue result = DeepCopy([](const at::Tensor& tensor) {
    return tensor.detach().to(at::kCPU, tensor.scalar_type(), false, /*copy=*/true);
  })(*on_device);
  if (!options.trace.empty() && !module.hasattr(kRankAttribute)) {
    trace_here(module, options);
  }
  if (!options.output.empty()) {
    const std::vector<char> bytes = torch::jit::pickle_save(result);
    write_file(options.output, {bytes.data(), bytes.size()});
  }

  Json tensors = Json::array();
  std::string text = describe(result) + "\n";
  for_each_tensor(result, [&](const at::Tensor& tensor) {
    Json& entry = tensors.emplace_back(Json{{"type", describe(tensor)}});
    if (is_plain(tensor) && tensor.numel() > 0 && !tensor.is_complex()) {
      const at::Tensor numbers = tensor.to(at::kDouble);
      entry["min"] = numbers.min().item<double>();
      entry["mean"] = numbers.mean().item<double>();
      entry["max"] = numbers.max().item<double>();
      text += fmt::format("  {}: min {:.4g}, mean {:.4g}, max {:.4g}\n", describe(tensor), entry["min"].get<double>(),
                          entry["mean"].get<double>(), entry["max"].get<double>());
    }
  });
  return options.json ? format_json({{"result", describe(result)}, {"tensors", tensors}}) : printable(text);
}

}  // namespace cleave::cli
