#include <fmt/ranges.h>

#include <unordered_set>

#include "cli/request.h"
#include "frontend/binding.h"
#include "ir/program.h"
#include "ir/values.h"
#include "support/json.h"
#include "support/text.h"

namespace cleave::cli {
namespace {

/// The bytes of the module's tensors and of the constants in its methods. Each storage counts once.
Bytes weight_bytes(const jit::Module& module) {
  std::unordered_set<const void*> seen;
  Bytes bytes = 0;
  const auto add = [&](const at::Tensor& tensor) {
    if (tensor.has_storage() && seen.insert(tensor.storage().unsafeGetStorageImpl()).second) {
      bytes += static_cast<Bytes>(tensor.storage().nbytes());
    }
  };
  for_each_tensor(module._ivalue(), add);
  for (const jit::Module& each : module.modules()) {
    for (const jit::Method& method : each.get_methods()) {
      for (const jit::Node* node : all_nodes(*method.graph())) {
        if (node->kind() == prim::Constant && holds_tensors(node->output()->type())) {
          for_each_tensor(jit::toIValue(node->output()).value_or(c10::IValue()), add);
        }
      }
    }
  }
  return bytes;
}

/// The pruned module's arguments: the example, or the values that the original computes from it for --new-inputs.
Inputs arguments_for(const jit::Module& module, const Options& options) {
  Inputs example = example_for(module, options);
  if (options.new_inputs.empty()) {
    return example;
  }
  const c10::IValue made =
      call(cleave::prune(module, options.new_inputs, {}, {}, options.method), "forward", example, options.model);
  return options.new_inputs.size() == 1 ? Inputs{made} : made.toTupleRef().elements().vec();
}

}  // namespace

std::string prune(const Options& options) {
  protect_inputs(options, options.model);
  const jit::Module module = load(options.model, c10::kCPU);
  const jit::Module pruned =
      cleave::prune(module, options.outputs, options.new_inputs, options.reserved, options.method);
  const Bytes before = weight_bytes(module);
  const Bytes after = weight_bytes(pruned);
  const std::string signature = signature_of(pruned.get_method("forward"));
  Json json{{"method", signature}, {"weight_bytes", after}, {"original_weight_bytes", before}};
  std::string text = fmt::format("{}\nweights: {} of {}\n", signature, format_bytes(after), format_bytes(before));
  if (has_example(options)) {
    const Inputs arguments = arguments_for(module, options);
    json["inputs"] = c10::fmap(arguments, [](const c10::IValue& each) { return describe(each); });
    // A call may change a module's state, so the one that is saved is not the one that runs.
    const jit::Module trial = cleave::prune(pruned, {});
    json["result"] = describe(call(trial, "forward", arguments, "the pruned module"));
    text +=
        fmt::format("for the example: {} -> {}\n", describe_arguments(arguments), json["result"].get<std::string>());
  }
  save(pruned, options.output);
  return options.json ? format_json(json) : printable(text + "wrote " + options.output + "\n");
}

}  // namespace cleave::cli
