#include "ir/clone_module.h"

#include <torch/csrc/jit/api/function_impl.h>

#include <algorithm>

#include "ir/passes.h"

namespace cleave {

std::shared_ptr<jit::CompilationUnit> unit_beside(const jit::Module& module) {
  // The new methods still name classes of the old unit, so the new unit keeps it alive.
  return {new jit::CompilationUnit(),
          [original = module._ivalue()->compilation_unit()](jit::CompilationUnit* own) { delete own; }};
}

jit::Module clone_module_type(const jit::Module& module, DeepCopy& copy) {
  const c10::ClassTypePtr type = module.type();
  jit::Module clone(type->name().value_or(c10::QualifiedName("__torch__.Module")), unit_beside(module));
  for (std::size_t slot = 0; slot < type->numAttributes(); ++slot) {
    clone.register_attribute(type->getAttributeName(slot), type->getAttribute(slot),
                             copy(module._ivalue()->getSlot(slot)), type->is_parameter(slot), type->is_buffer(slot));
  }
  for (std::size_t slot = 0; slot < type->numConstants(); ++slot) {
    clone.type()->addConstant(type->getConstantName(slot), type->getConstant(slot));
  }
  return clone;
}

void add_function(jit::Module& clone, const jit::Module& module, const jit::Function& original,
                  const std::shared_ptr<jit::Graph>& graph) {
  const c10::ClassTypePtr type = clone.type();
  graph->lint();
  jit::Function* function = define_function(*clone._ivalue()->compilation_unit(),
                                            c10::QualifiedName(type->annotation_str(), original.name()), graph);
  function->setSchema(original.getSchema().cloneWithRemappedTypes(
      [&](c10::TypePtr each) -> c10::TypePtr { return each == module.type() ? type : std::move(each); }));
  if (std::ranges::count(module.type()->getForwardPreHooks(), &original) > 0) {
    type->addForwardPreHook(function);
  } else if (std::ranges::count(module.type()->getForwardHooks(), &original) > 0) {
    type->addForwardHook(function);
  } else {
    type->addMethod(function);
  }
}

std::vector<jit::Function*> functions_of(const jit::Module& module) {
  const c10::ClassTypePtr type = module.type();
  std::vector<jit::Function*> functions = type->methods();
  functions.insert(functions.end(), type->getForwardPreHooks().begin(), type->getForwardPreHooks().end());
  functions.insert(functions.end(), type->getForwardHooks().begin(), type->getForwardHooks().end());
  return functions;
}

void add_properties(jit::Module& clone, const jit::Module& module) {
  const auto own = [&](const jit::Function* function) {
    return function == nullptr ? nullptr : clone.type()->findMethod(function->name());
  };
  for (const c10::ClassType::Property& property : module.type()->properties()) {
    if (own(property.getter) != nullptr) {
      clone.type()->addProperty(property.name, own(property.getter), own(property.setter));
    }
  }
}

std::unordered_set<std::string> rebound_attributes(const jit::Module& module) {
  std::unordered_set<std::string> names;
  std::unordered_set<const c10::ClassType*> seen;
  for (const jit::Module& each : module.modules()) {
    if (!seen.insert(each.type().get()).second) {
      continue;
    }
    for (jit::Function* function : functions_of(each)) {
      for_each_node(jit::toGraphFunction(*function).graph()->block(), [&](const jit::Node* node) {
        if (node->kind() == prim::SetAttr) {
          names.insert(node->s(c10::attr::name));
        }
      });
    }
  }
  return names;
}

}  // namespace cleave
