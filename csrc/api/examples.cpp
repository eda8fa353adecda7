#include "api/examples.h"

#include <algorithm>

#include "analysis/binding.h"
#include "analysis/values.h"
#include "io/example_json.h"

namespace cleave {
namespace {

Bytes bytes_of(const Inputs& bound) {
  Bytes bytes = 0;
  for (const c10::IValue& argument : c10::ArrayRef(bound).slice(1)) {
    for_each_tensor(argument, [&](const at::Tensor& tensor) { bytes += is_plain(tensor) ? dense_bytes(tensor) : 0; });
  }
  return bytes;
}

}  // namespace

Examples bind_examples(const torch::jit::Module& module, const std::vector<Method>& methods) {
  Examples examples;
  std::vector<std::vector<Inputs>> all;
  for (const Method& method : methods) {
    const std::size_t at = std::ranges::find(examples.methods, method.name) - examples.methods.begin();
    if (at == all.size()) {
      examples.methods.push_back(method.name);
      all.emplace_back();
    }
    all[at].push_back(bind_example(module, method.name, method.example));
  }
  for (std::vector<Inputs>& own : all) {
    std::ranges::stable_sort(own, std::greater{}, bytes_of);
    examples.largest.push_back(own.front());
  }
  for (std::size_t at = 0; at < all.size(); ++at) {
    for (const Inputs& example : all[at]) {
      examples.outlines.push_back({examples.methods[at], outline_example(example)});
      if (&example != &all[at].front()) {
        examples.others.emplace_back(examples.largest)[at] = example;
      }
    }
  }
  return examples;
}

Examples requested_examples(const torch::jit::Module& module, const Inputs& example, const Config& config) {
  std::vector<Method> methods = config.methods;
  if (methods.empty() || !example.empty()) {
    methods.insert(methods.begin(), {"forward", example});
  }
  return bind_examples(module, methods);
}

}  // namespace cleave
