#include "frontend/examples.h"

#include <ATen/CPUGeneratorImpl.h>
#include <fmt/ranges.h>
#include <torch/csrc/jit/api/function_impl.h>
#include <torch/csrc/jit/serialization/pickle.h>

#include <algorithm>

#include "export/importer.h"
#include "frontend/binding.h"
#include "frontend/example_json.h"
#include "frontend/inputs.h"
#include "frontend/machine.h"
#include "ir/inline_calls.h"
#include "ir/values.h"
#include "plan/profile_json.h"
#include "support/fail.h"

namespace cleave {
namespace {

Bytes bytes_of(const Inputs& bound) {
  Bytes bytes = 0;
  for (const c10::IValue& argument : c10::ArrayRef(bound).slice(1)) {
    for_each_tensor(argument, [&](const at::Tensor& tensor) { bytes += is_plain(tensor) ? dense_bytes(tensor) : 0; });
  }
  return bytes;
}

/// The string constants and default arguments in a method's code. A plan may record them, as they are no user data.
std::vector<c10::IValue> values_in_code(const jit::Module& module, const std::string& method) {
  jit::Function& function = find_method(module, method).function();
  std::vector<c10::IValue> values;
  bool has_only_tensors = true;
  for (const c10::Argument& argument : c10::ArrayRef(function.getSchema().arguments()).slice(1)) {
    values.push_back(argument.default_value().value_or(c10::IValue()));
    has_only_tensors = has_only_tensors && is_one_tensor(argument.type());
  }
  if (has_only_tensors) {
    return {};
  }
  const Inlined inlined = inline_calls(*jit::toGraphFunction(function).graph(), module._ivalue());
  for_each_node(inlined.graph->block(), [&](const jit::Node* node) {
    if (node->kind() == prim::Constant && node->output()->type()->kind() == c10::TypeKind::StringType) {
      values.emplace_back(node->s(c10::attr::value));
    }
  });
  return values;
}

/// The sample inputs of an exported program, on the host. Nothing if it has none, or if they need Python to be read.
std::optional<Inputs> sample_in(const exported::Source& source) {
  try {
    const c10::IValue call = jit::pickle_load({source.sample.begin(), source.sample.end()});
    Inputs arguments = call.toTupleRef().elements().at(0).toTupleRef().elements().vec();
    for (const auto& keyword : call.toTupleRef().elements().at(1).toGenericDict()) {
      arguments.push_back(keyword.value());
    }
    DeepCopy to_host([](const at::Tensor& tensor) { return tensor.detach().cpu(); });
    return c10::fmap(arguments, std::ref(to_host));
  } catch (const std::exception&) {
    return std::nullopt;
  }
}

/// For an exported method: the name of each argument that is a keyword, and "" for the others.
std::optional<std::vector<std::string>> exported_keywords(const jit::Module& module, const std::string& method) {
  if (exported::source_of(module) == nullptr) {
    return std::nullopt;
  }
  return c10::fmap(c10::ArrayRef(find_method(module, method).function().getSchema().arguments()).slice(1),
                   [](const c10::Argument& each) { return each.kwarg_only() ? each.name() : std::string(); });
}

}  // namespace

Inputs example_or_default(const jit::Module& module, const std::string& method, const Inputs& example) {
  const exported::Source* source = exported::source_of(module);
  if (!example.empty() || source == nullptr || method != "forward") {
    return example;
  }
  if (std::optional<Inputs> sample = sample_in(*source)) {
    return *std::move(sample);
  }
  const at::Generator generator = at::detail::createCPUGenerator(0);
  DeepCopy fill([&](const at::Tensor& hint) {
    return random_input(describe(hint), {hint.sizes().vec(), hint.scalar_type()}, generator);
  });
  return c10::fmap(source->hinted, std::ref(fill));
}

Examples bind_examples(const torch::jit::Module& module, const std::vector<Method>& methods) {
  Examples examples;
  std::vector<std::vector<Inputs>> all;
  for (const Method& method : methods) {
    const std::size_t at = std::ranges::find(examples.methods, method.name) - examples.methods.begin();
    if (at == all.size()) {
      examples.methods.push_back(method.name);
      all.emplace_back();
    }
    all[at].push_back(bind_example(module, method.name, example_or_default(module, method.name, method.example)));
  }
  for (std::vector<Inputs>& own : all) {
    std::ranges::stable_sort(own, std::greater{}, bytes_of);
    examples.largest.push_back(own.front());
  }
  for (std::size_t at = 0; at < all.size(); ++at) {
    const std::vector<c10::IValue> public_values = values_in_code(module, examples.methods[at]);
    for (const Inputs& example : all[at]) {
      examples.outlines.push_back(
          {examples.methods[at],
           outline_example(example, public_values, exported_keywords(module, examples.methods[at]))});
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

std::string describe_examples(const std::vector<Inputs>& examples) {
  return without_lists_of_numbers(fmt::to_string(
      fmt::join(c10::fmap(examples, [](const Inputs& each) { return describe_arguments(each); }), ", ")));
}

Examples recorded_examples(const jit::Module& module, const Plan& plan, const Inputs& example) {
  const c10::Device caller = to_torch_device(plan.caller);
  DeepCopy to_caller([&](const at::Tensor& tensor) { return is_present(caller) ? tensor.to(caller) : tensor; });
  std::vector<Method> methods;
  for (const std::string& name : plan.methods) {
    if (name == "forward" && !example.empty()) {
      methods.push_back({name, example});
      continue;
    }
    for (const Plan::Example& recorded : plan.examples) {
      if (recorded.method == name) {
        methods.push_back({name, stand_in_example(recorded.arguments)});
        methods.back().example =
            to_caller(c10::ivalue::Tuple::create(methods.back().example)).toTupleRef().elements().vec();
      }
    }
    if (methods.empty() || methods.back().name != name) {
      fail("it records no example for {}", name);
    }
  }
  return bind_examples(module, methods);
}

Program with_argument_forms(Program program, const std::vector<Plan::Example>& outlines) {
  const c10::ArrayRef<jit::Value*> inputs = program.graph->inputs();
  for (const Plan::Example& outline : outlines) {
    const std::vector<ArgumentForm> forms = forms_in(outline.arguments);
    if (outline.method != program.method || forms.size() > inputs.size()) {
      continue;
    }
    const c10::ArrayRef<jit::Value*> arguments = inputs.slice(inputs.size() - forms.size());  // Without `self`.
    for (std::size_t i = 0; i < forms.size(); ++i) {
      program.has_expanded_argument |= forms[i].is_expanded;
      if (forms[i].is_host_only) {
        program.host_only_arguments.insert(arguments[i]);
      }
    }
  }
  return program;
}

}  // namespace cleave
