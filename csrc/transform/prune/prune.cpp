#include "transform/prune/prune.h"

#include <fmt/ranges.h>
#include <torch/csrc/jit/api/function_impl.h>

#include <algorithm>

#include "ir/names.h"
#include "support/fail.h"
#include "support/interrupt.h"
#include "support/text.h"
#include "transform/prune/assemble.h"
#include "transform/prune/slice.h"

namespace cleave {
namespace {

void check_reserved(const jit::Module& module, const std::vector<std::string>& reserved) {
  if (reserved.empty()) {
    return;
  }
  std::vector<std::string> paths;
  for (const auto& attribute : module.named_attributes()) {
    paths.push_back(attribute.name);
  }
  std::ranges::sort(paths);
  for (const std::string& path : reserved) {
    if (!std::ranges::binary_search(paths, path)) {
      fail("reserved has '{}', which is no weight, attribute or submodule\n  the nearest names are: {}", path,
           paths.empty() ? "none, as is so after freezing" : fmt::format("{}", fmt::join(nearest(path, paths), ", ")));
    }
  }
}

std::vector<Place> find_all(Places& places, const std::vector<std::string>& names, std::string_view key) {
  return c10::fmap(names, [&](const std::string& name) { return places.find(name, key); });
}

void refuse_repeats(const std::vector<Place>& inputs) {
  std::map<std::pair<const jit::Value*, std::vector<std::string>>, const Place*> seen;
  for (const Place& place : inputs) {
    if (const auto [first, is_new] = seen.try_emplace({place.sites[0].values[0], place.parts}, &place); !is_new) {
      fail("the inputs {} and {} are one value\n  give it once", first->second->name, place.name);
    }
  }
}

SliceContext make_context(Program program, Criteria criteria, Places& places) {
  Effects effects = find_effects(program);
  AliasAnalysis aliases(program, effects);
  check_interrupt();
  const auto draws =
      std::ranges::count_if(effects.order, [&](const jit::Node* node) { return effects.of.at(node).draws; });
  DependenceGraph dependences = find_dependences(program, effects, aliases.locations(),
                                                 [&](const jit::Node* draw) { return draws < 2 || places.runs(draw); });
  return {std::move(program), std::move(criteria), std::move(effects), std::move(aliases), std::move(dependences)};
}

std::vector<c10::Argument> arguments_of(const jit::Function& method, const std::vector<Criterion>& inputs) {
  const std::vector<c10::Argument>& original = method.getSchema().arguments();
  if (inputs.empty()) {
    return {original.begin() + 1, original.end()};
  }
  std::vector<c10::Argument> taken = original;
  return c10::fmap(inputs, [&](const Criterion& criterion) {
    return criterion.is_argument() ? original[criterion.place.sites[0].values[0]->offset()]
                                   : taken.emplace_back(argument_name(criterion.place.name, taken), criterion.type);
  });
}

}  // namespace

jit::Module prune_module(const jit::Module& module, const PruneRequest& request) {
  jit::Function& method = find_method(module, request.method).function();
  check_reserved(module, request.reserved);
  const Inlined inlined = inline_calls(*jit::toGraphFunction(method).graph(), module._ivalue());
  check_can_prune(module, method, *inlined.graph);

  Places places(module, method, inlined);
  const std::vector<Place> outputs =
      find_all(places, request.outputs.empty() ? std::vector<std::string>(1) : request.outputs, "outputs");
  const std::vector<Place> inputs = find_all(places, request.inputs, "inputs");
  refuse_repeats(inputs);
  Criteria criteria = mark_criteria(inlined.graph, outputs, inputs);

  const SliceContext context = make_context(
      {method.name(), inlined.graph, find_attributes(*inlined.graph, module._ivalue())}, std::move(criteria), places);
  const ItemSet kept = backward_slice(context, places, request.reserved);
  return assemble(module, extract(context, kept, inlined.calls), arguments_of(method, context.criteria.inputs),
                  request.reserved);
}

}  // namespace cleave
