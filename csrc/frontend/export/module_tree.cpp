#include "export/module_tree.h"

#include <algorithm>

#include "support/fail.h"

namespace cleave::exported {
namespace {

constexpr std::ptrdiff_t kLongestPath = 200;

std::string parent_of(const std::string& path) {
  const std::size_t dot = path.rfind('.');
  return dot == std::string::npos ? "" : path.substr(0, dot);
}

std::string last_name(const std::string& path) {
  return path.substr(path.rfind('.') + 1);
}

c10::TypePtr declared_type(const c10::IValue& value) {
  return value.isTensor() ? c10::TensorType::get() : value.type();
}

}  // namespace

ModuleTree::ModuleTree(std::shared_ptr<jit::CompilationUnit> unit, bool training)
    : unit_(std::move(unit)), training_(training) {
  new_module("");
}

jit::Module ModuleTree::new_module(const std::string& path) {
  jit::Module module(c10::QualifiedName("__torch__.exported.Module"), unit_, /*shouldMangle=*/true);
  if (path.empty()) {
    attributes_.emplace(path, module._ivalue());
  } else {
    add_attribute(path, module._ivalue(), Role::kAttribute);
  }
  module_paths_.insert(path);
  add_attribute(child_path(path, "training"), training_, Role::kAttribute);
  return module;
}

jit::Module ModuleTree::module_at(const std::string& path) {
  const auto found = attributes_.find(path);
  if (found == attributes_.end()) {
    return new_module(path);
  }
  if (!found->second.isModule()) {
    fail("'{}' is both a module and a weight", path);
  }
  return found->second.toModule();
}

void ModuleTree::add_attribute(const std::string& path, const c10::IValue& value, Role role) {
  if (last_name(path).empty() || path.starts_with('.') || std::ranges::count(path, '.') > kLongestPath) {
    fail("'{}' is no path of a module or a weight", path);
  }
  const jit::Module owner = module_at(parent_of(path));
  const std::size_t slot = owner.type()->addAttribute(last_name(path), declared_type(value), role == Role::kParameter,
                                                      role == Role::kBuffer);
  owner._ivalue()->setSlot(slot, value);
  attributes_.emplace(path, value);
}

std::string ModuleTree::add_weight(std::string path, const at::Tensor& tensor, Role role) {
  for (auto taken = attributes_.find(path); taken != attributes_.end(); taken = attributes_.find(path)) {
    if (taken->second.isTensor() && taken->second.toTensor().is_same(tensor)) {
      return path;
    }
    path += '_';  // Each method numbers its constants from zero.
  }
  add_attribute(path, tensor, role);
  return path;
}

jit::Value* ModuleTree::emit_read(const std::string& path, std::unordered_map<std::string, jit::Value*>& reads) const {
  if (const auto found = reads.find(path); found != reads.end()) {
    return found->second;
  }
  jit::Value* owner = emit_read(parent_of(path), reads);
  jit::Graph& graph = *owner->owningGraph();
  jit::Node* read = graph.insertNode(graph.create(prim::GetAttr, {owner}))->s_(c10::attr::name, last_name(path));
  return reads[path] = read->output()->setType(declared_type(attributes_.at(path)));
}

}  // namespace cleave::exported
