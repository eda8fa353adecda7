#include <fmt/format.h>
#include <torch/csrc/jit/api/function_impl.h>
#include <torch/csrc/jit/serialization/python_print.h>

#include <algorithm>
#include <unordered_map>

#include "archive/module_writer.h"
#include "ir/clone_module.h"

namespace cleave {
namespace {

c10::ClassTypePtr as_module_class(const c10::TypePtr& type) {
  return type->is_module() ? type->cast<c10::ClassType>() : nullptr;
}

bool may_hold_module(const c10::TypePtr& type) {
  return type->is_module() || type->kind() == c10::TypeKind::InterfaceType || type->kind() == c10::TypeKind::AnyType ||
         std::ranges::any_of(type->containedTypes(), may_hold_module);
}

/// A key for comparing classes: the source as saved, with addresses in place of other classes, functions and tensors.
std::string code_of(const c10::ClassTypePtr& type) {
  std::vector<c10::IValue> constants;
  jit::PrintDepsTable dependencies;
  jit::PythonPrint printer(constants, dependencies, [&](const c10::Type& named) -> std::optional<std::string> {
    if (const auto cast = named.cast<c10::NamedType>(); !cast || !cast->name()) {
      return std::nullopt;
    }
    return &named == type.get() ? "Self" : fmt::to_string(fmt::ptr(&named));
  });
  printer.printNamedType(type);
  std::string code = printer.str();
  for (const c10::IValue& constant : constants) {
    // Only a tensor's address is sure to outlive `constants`. Any other constant makes the key unique to this class.
    code += fmt::format(" {}", constant.isTensor() ? constant.internalToPointer() : fmt::ptr(type.get()));
  }
  return code;
}

class Sharer {
 public:
  explicit Sharer(const jit::Module& module) : module_(module) {}

  jit::Module run() {
    const c10::StrongTypePtr root = copy_class(module_.type());
    return is_possible_ ? jit::Module(retyped(*module_._ivalue(), root)) : module_;
  }

 private:
  const c10::StrongTypePtr& shared(const c10::ClassTypePtr& type) {
    const c10::StrongTypePtr*& found = shared_[type.get()];
    if (found == nullptr) {
      const c10::StrongTypePtr copy = copy_class(type);
      const std::string code = is_possible_ ? code_of(copy.type_->expect<c10::ClassType>()) : "";
      found = &by_code_.try_emplace(code, copy).first->second;
    }
    return *found;
  }

  /// Copies a class, with shared classes for its submodules, into a unit of its own, which is freed for a duplicate.
  c10::StrongTypePtr copy_class(const c10::ClassTypePtr& type) {
    const std::shared_ptr<jit::CompilationUnit> unit = unit_beside(module_);
    const c10::ClassTypePtr copy = c10::ClassType::create(type->name(), unit, /*is_module=*/true);
    is_possible_ &= type->getForwardPreHooks().empty() && type->getForwardHooks().empty();
    for (std::size_t slot = 0; slot < type->numAttributes(); ++slot) {
      const c10::TypePtr& own = type->getAttribute(slot);
      const c10::ClassTypePtr submodule = as_module_class(own);
      is_possible_ &= submodule || !may_hold_module(own);
      copy->addAttribute(type->getAttributeName(slot), submodule ? shared(submodule).type_ : own,
                         type->is_parameter(slot), type->is_buffer(slot));
    }
    for (std::size_t slot = 0; slot < type->numConstants(); ++slot) {
      copy->addConstant(type->getConstantName(slot), type->getConstant(slot));
    }
    for (jit::Function* method : type->methods()) {
      if (!is_possible_) {
        break;
      }
      const std::shared_ptr<jit::Graph> graph = jit::toGraphFunction(*method).graph()->copy();
      retype(graph->inputs()[0], copy);
      jit::Function* function =
          unit->create_function(c10::QualifiedName(copy->annotation_str(), method->name()), graph);
      std::vector<c10::Argument> arguments = method->getSchema().arguments();
      arguments[0] = arguments[0].cloneWithType(copy);
      function->setSchema(method->getSchema().cloneWithArguments(std::move(arguments)));
      copy->addMethod(function);
    }
    return {unit, copy};
  }

  /// Gives a module, and the submodules that are read from it, their new classes.
  void retype(jit::Value* module, const c10::ClassTypePtr& type) {
    module->setType(type);
    for (const auto& [user, offset] : module->uses()) {
      const bool is_access = offset == 0 && (user->kind() == prim::GetAttr || user->kind() == prim::SetAttr);
      const c10::ClassTypePtr submodule =
          is_access ? as_module_class(type->getAttribute(user->s(c10::attr::name))) : nullptr;
      if (submodule && user->kind() == prim::GetAttr) {
        retype(user->output(), submodule);
      } else {
        is_possible_ &= is_access ? !submodule : offset == 0 && user->kind() == prim::CallMethod;
      }
    }
  }

  c10::intrusive_ptr<c10::ivalue::Object> retyped(const c10::ivalue::Object& module, const c10::StrongTypePtr& type) {
    c10::intrusive_ptr<c10::ivalue::Object>& copy = objects_[&module];
    if (!copy) {
      copy = c10::ivalue::Object::create(type, module.slots().size());
      for (std::size_t slot = 0; slot < module.slots().size(); ++slot) {
        const c10::IValue& value = module.getSlot(slot);
        const c10::ClassTypePtr submodule = as_module_class(module.type()->getAttribute(slot));
        copy->setSlot(slot, submodule ? retyped(value.toObjectRef(), shared(submodule)) : value);
      }
    }
    return copy;
  }

  const jit::Module& module_;
  bool is_possible_ = true;
  std::unordered_map<std::string, c10::StrongTypePtr> by_code_;
  std::unordered_map<const c10::ClassType*, const c10::StrongTypePtr*> shared_;
  std::unordered_map<const c10::ivalue::Object*, c10::intrusive_ptr<c10::ivalue::Object>> objects_;
};

}  // namespace

jit::Module share_classes(const jit::Module& module) {
  return Sharer(module).run();
}

}  // namespace cleave
