#include <torch/csrc/jit/api/function_impl.h>
#include <torch/csrc/jit/passes/constant_pooling.h>

#include "frontend/binding.h"
#include "frontend/examples.h"
#include "ir/clone_module.h"
#include "ir/inline_calls.h"
#include "ir/passes.h"
#include "support/fail.h"
#include "transform/fuse/evaluation.h"
#include "transform/fuse/fuse.h"
#include "transform/split/rewrite.h"

namespace cleave {
namespace {

/// The attribute in which a fused module carries its groups, as a list of (name, nodes, bytes saved).
constexpr const char* kGroupsAttribute = "_cleave_groups";

void check_can_fuse(const jit::Module& module) {
  if (is_split(*module.type()) || module.hasattr(kGroupsAttribute)) {
    fail("the module is already {}\n  fuse the original, or split it with fuse set",
         module.hasattr(kGroupsAttribute) ? "fused" : "split");
  }
  if (module.find_method("__getstate__")) {
    fail(
        "cannot fuse a module that defines __getstate__: its saved state would lack the list of groups\n"
        "  wrap it in another module, and fuse that");
  }
}

c10::IValue to_attribute(const std::vector<AppliedGroup>& groups) {
  c10::impl::GenericList list(
      c10::TupleType::create({c10::StringType::get(), c10::ListType::ofStrings(), c10::IntType::get()}));
  for (const AppliedGroup& each : groups) {
    list.push_back(c10::ivalue::Tuple::create(each.group.name, each.group.nodes, each.group.bytes_saved));
  }
  return list;
}

}  // namespace

jit::Module fuse_module(const jit::Module& module, const Inputs& example, const FuseOptions& options) {
  check_can_fuse(module);
  const Inputs bound = bind_example(module, options.method, example_or_default(module, options.method, example));
  jit::Function& method = module.get_method(options.method).function();
  Program program = simplify(*jit::toGraphFunction(method).graph(), module._ivalue(), options.method);
  refuse_opaque(*program.graph, "fuse " + options.method);
  refuse_autocast(*program.graph, "fuse " + options.method);
  const std::vector<std::string> flags =
      options.exact ? std::vector<std::string>() : assume_evaluation(program, module._ivalue());
  Analysis analysis = analyze({std::move(program)}, {});
  const Model sized = size_values(analysis, {bound});
  const Permits permits(analysis.graph.tasks.size(), {.may_pack = !options.exact});
  const std::vector<ChosenGroup> chosen =
      choose_groups(analysis.graph, find_members(analysis, sized, permits), options.lone_ops);
  const c10::IValue groups = to_attribute(apply_groups(analysis, chosen, &sized).groups);
  std::shared_ptr<jit::Graph> fused_graph = analysis.methods[0].program.graph;
  pass_images_on(*fused_graph, [](const jit::Node* /*maker*/, const jit::Node* /*reader*/) { return true; });
  if (!options.exact) {
    put_results_in_arena(*fused_graph);
  }
  const auto inlined = [&](jit::Function& function) {
    std::shared_ptr<jit::Graph> graph = inline_calls(*jit::toGraphFunction(function).graph(), module._ivalue()).graph;
    jit::ConstantPooling(graph);  // A branch with nothing but a constant would be saved as code that does not parse.
    return graph;
  };
  if (!flags.empty()) {
    fused_graph = choose_by_mode(flags, *inlined(method), *fused_graph);
  }

  Relocator relocator(Relocation::kCopy);
  DeepCopy copy([&](const at::Tensor& tensor) { return relocator(tensor, tensor.device()); });
  jit::Module fused = clone_module_type(module, copy);
  for (jit::Function* function : functions_of(module)) {
    const std::shared_ptr<jit::Graph> graph = function == &method ? fused_graph : inlined(*function);
    graph->inputs()[0]->setType(fused.type());
    unfold_generators(*graph);
    add_function(fused, module, *function, graph);
  }
  add_properties(fused, module);
  fused.register_attribute(kGroupsAttribute, groups.type(), groups);
  return fused;
}

std::vector<FusedGroup> recorded_groups(const jit::Module& module) {
  const c10::IValue groups = module.attr(kGroupsAttribute, to_attribute({}));
  return c10::fmap(groups.toListRef(), [](const c10::IValue& group) {
    const auto& fields = group.toTupleRef().elements();
    return FusedGroup{fields.at(0).toStringRef(), fields.at(1).to<std::vector<std::string>>(), fields.at(2).toInt()};
  });
}

}  // namespace cleave
