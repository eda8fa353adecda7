#include "ir/builder.h"

#include <functional>
#include <vector>

#include "ir/values.h"

namespace cleave {
namespace {

namespace aten = c10::aten;
namespace prim = c10::prim;
namespace jit = torch::jit;
using c10::TypeKind;
using torch::jit::Graph;
using torch::jit::Node;
using torch::jit::WithInsertPoint;
using Emit = std::function<jit::Value*()>;

jit::Value* emit_if(jit::Value* condition, const c10::TypePtr& type, const Emit& yes, const Emit& no) {
  Graph& graph = *condition->owningGraph();
  Node* node = graph.insertNode(graph.create(prim::If, {condition}));
  for (const Emit* branch : {&yes, &no}) {
    torch::jit::Block* block = node->addBlock();
    const WithInsertPoint guard(block);
    block->registerOutput((*branch)());
  }
  return node->output()->setType(type);
}

void emit_for_each(jit::Value* list, const std::function<void(jit::Value*)>& body) {
  Graph& graph = *list->owningGraph();
  jit::Value* always = graph.insertConstant(true);
  Node* loop = graph.insertNode(graph.create(prim::Loop, {graph.insert(aten::len, {list}), always}, 0));
  torch::jit::Block* block = loop->addBlock();
  const WithInsertPoint guard(block);
  body(graph.insert(aten::__getitem__, {list, block->addInput()->setType(c10::IntType::get())}));
  block->registerOutput(always);
}

/// Emits a run-time type test: `use(value)` with the value cast to `type` if it has that type, and else `other()`.
jit::Value* emit_narrowed(jit::Value* value, const c10::TypePtr& type, const c10::TypePtr& result,
                          const std::function<jit::Value*(jit::Value*)>& use, const Emit& other) {
  Graph& graph = *value->owningGraph();
  jit::Value* is_one = value->type()->kind() == TypeKind::OptionalType
                           ? graph.insert(aten::__isnot__, {value, graph.insertConstant(c10::IValue())})
                           : graph.insertNode(graph.createIsInstance(value, {type}))->output();
  return emit_if(is_one, result, [&] { return use(graph.insertUncheckedCast(value, type)); }, other);
}

/// The types that an Optional or a Union may hold and for which `matter` is true. For Any, just Tensor.
std::vector<c10::TypePtr> alternatives(const c10::TypePtr& type, bool (*matter)(const c10::TypePtr&) = holds_tensors) {
  std::vector<c10::TypePtr> types = type->containedTypes().vec();
  std::erase_if(types, std::not_fn(matter));
  return type->kind() == TypeKind::AnyType ? std::vector<c10::TypePtr>{c10::TensorType::get()} : types;
}

bool is_choice(const c10::TypePtr& type) {
  return type->kind() == TypeKind::OptionalType || type->kind() == TypeKind::UnionType ||
         type->kind() == TypeKind::AnyType;
}

/// Emits code that rebuilds a value with each of its tensors replaced.
struct Rebuilder {
  std::function<jit::Value*(jit::Value*)> replace;
  bool copies_all = false;  ///< Also copy objects, and containers without tensors.

  jit::Value* operator()(jit::Value* value) const {
    const c10::TypePtr type = value->type();
    Graph& graph = *value->owningGraph();
    const auto matters = copies_all ? holds_mutables : holds_tensors;
    if (!matters(type) || value->mustBeNone()) {
      return value;
    }
    if (is_tensor(type)) {
      return replace(value);
    }
    if (is_choice(type)) {
      return rebuild_choice(value, alternatives(type, matters));
    }
    if (type->kind() == TypeKind::ListType) {
      jit::Value* list = graph.insertNode(graph.createList(type->containedType(0), {}))->output();
      emit_for_each(value, [&](jit::Value* item) { graph.insert(aten::append, {list, (*this)(item)}); });
      return list;
    }
    if (type->kind() == TypeKind::DictType) {
      jit::Value* dict =
          graph.insertNode(graph.createDict(type->containedType(0), type->containedType(1), {}, {}))->output();
      emit_for_each(graph.insert(aten::keys, {value}), [&](jit::Value* key) {
        graph.insert(aten::_set_item, {dict, key, (*this)(graph.insert(aten::__getitem__, {value, key}))});
      });
      return dict;
    }
    if (const auto tuple = type->cast<c10::TupleType>()) {
      const std::vector<jit::Value*> fields =
          c10::fmap(graph.insertNode(graph.createTupleUnpack(value))->outputs(), *this);
      return graph.insertNode(graph.createTuple(fields, tuple->name() ? tuple : nullptr))->output();
    }
    const auto object = type->cast<c10::ClassType>();
    return object && !is_native_class(object) ? rebuild_object(value, object) : value;
  }

  jit::Value* rebuild_object(jit::Value* value, const c10::ClassTypePtr& type) const {
    Graph& graph = *value->owningGraph();
    jit::Value* result = copies_all ? graph.insertNode(graph.createObject(type))->output() : value;
    for (const c10::ClassAttribute& field : type->getAttributes()) {
      if (copies_all || holds_tensors(field.getType())) {
        jit::Value* content = (*this)(graph.insertGetAttr(value, field.getName()));
        graph.insertNode(graph.createSetAttr(result, field.getName(), content));
      }
    }
    return result;
  }

  jit::Value* rebuild_choice(jit::Value* value, c10::ArrayRef<c10::TypePtr> types) const {
    if (types.empty()) {
      return value;
    }
    const auto rebuild = [&](jit::Value* narrow) {
      return is_tensor(narrow->type()) ? replace_if_defined(narrow) : (*this)(narrow);
    };
    return emit_narrowed(value, types[0], value->type(), rebuild,
                         [&] { return rebuild_choice(value, types.slice(1)); });
  }

  /// Replaces a tensor unless it is undefined, as attention's weights are when not asked for: operators reject such a
  /// tensor, and it is None only in Python. It is recognised by having no elements and a dtype past the ordinary ones.
  jit::Value* replace_if_defined(jit::Value* tensor) const {
    Graph& graph = *tensor->owningGraph();
    jit::Value* has_elements = graph.insert(aten::gt, {graph.insert(c10::Symbol::aten("numel"), {tensor}), 0});
    jit::Value* has_dtype =
        graph.insert(aten::le, {graph.insert(prim::dtype, {tensor}), static_cast<int>(at::kBFloat16)});
    return emit_if(
        graph.insert(aten::__or__, {has_elements, has_dtype}), tensor->type(), [&] { return replace(tensor); },
        [&] { return tensor; });
  }
};

}  // namespace

jit::Value* emit_map(jit::Value* value, const std::function<jit::Value*(jit::Value*)>& replace) {
  return Rebuilder{replace}(value);
}

jit::Value* emit_move(jit::Value* value, jit::Value* device) {
  Graph& graph = *value->owningGraph();
  return emit_map(value, [&](jit::Value* tensor) {
    // `Graph::insert` would try each overload of `to`, and leave the default arguments of all behind as constants.
    jit::Value* same_dtype = graph.insertConstant(c10::IValue());
    jit::Value* no = graph.insertConstant(false);
    Node* move = graph.create(aten::to, {tensor, device, same_dtype, /*non_blocking=*/no, /*copy=*/no});
    return graph.insertNode(move)->output()->setType(c10::TensorType::get());
  });
}

jit::Value* emit_copy(jit::Value* value) {
  const auto clone = [](jit::Value* tensor) { return tensor->owningGraph()->insert(aten::clone, {tensor}); };
  return Rebuilder{clone, /*copies_all=*/true}(value);
}

jit::Value* emit_fresh_move(jit::Value* value, jit::Value* device) {
  Graph& graph = *value->owningGraph();
  return emit_map(value, [&](jit::Value* tensor) {
    jit::Value* never = graph.insert(aten::__and__, {graph.insert(c10::Symbol::aten("is_grad_enabled"), {}), false});
    return graph.insert(aten::to, {tensor, device}, {{"non_blocking", never}});
  });
}

void emit_keep_alive(jit::Value* value) {
  Graph& graph = *value->owningGraph();
  const TypeKind kind = value->type()->kind();
  if (kind != TypeKind::TensorType && kind != TypeKind::ListType && kind != TypeKind::DictType) {
    return;
  }
  const c10::Symbol count = kind == TypeKind::TensorType ? c10::Symbol::aten("numel") : aten::len;
  emit_raise_if(graph.insert(aten::lt, {graph.insert(count, {value}), 0}), "unreachable");
}

void emit_raise_if(jit::Value* condition, const std::string& message) {
  Graph& graph = *condition->owningGraph();
  Node* branch = graph.insertNode(graph.create(prim::If, {condition}, 0));
  const WithInsertPoint guard(branch->addBlock());
  branch->addBlock();
  graph.insert(prim::RaiseException, {graph.insertConstant(message), graph.insertConstant(c10::IValue())});
}

jit::Value* emit_first_tensor(c10::ArrayRef<jit::Value*> values, const Emit& fallback) {
  if (values.empty()) {
    return fallback();
  }
  jit::Value* value = values[0];
  const c10::TypePtr type = value->type();
  Graph& graph = *value->owningGraph();
  const Emit in_the_rest = [&] { return emit_first_tensor(values.slice(1), fallback); };
  if (is_tensor(type)) {
    return value;
  }
  if (!holds_tensors(type) || value->mustBeNone()) {
    return in_the_rest();
  }
  // The later values are searched first and only once, or each optional argument would double the code.
  jit::Value* otherwise = in_the_rest();
  const Emit give_up = [&] { return otherwise; };
  if (is_choice(type)) {
    const auto search = [&](jit::Value* narrow) { return emit_first_tensor({narrow}, give_up); };
    return emit_narrowed(value, alternatives(type).front(), c10::TensorType::get(), search, give_up);
  }
  if (type->kind() == TypeKind::ListType || type->kind() == TypeKind::DictType) {
    jit::Value* list = type->kind() == TypeKind::ListType ? value : graph.insert(aten::values, {value});
    const Emit search = [&] { return emit_first_tensor({graph.insert(aten::__getitem__, {list, 0})}, give_up); };
    return emit_if(graph.insert(aten::gt, {graph.insert(aten::len, {list}), 0}), c10::TensorType::get(), search,
                   give_up);
  }
  std::vector<jit::Value*> fields;
  if (type->kind() == TypeKind::TupleType) {
    fields = graph.insertNode(graph.createTupleUnpack(value))->outputs().vec();
  } else if (const auto object = type->cast<c10::ClassType>()) {
    for (const c10::ClassAttribute& field : object->getAttributes()) {
      fields.push_back(graph.insertGetAttr(value, field.getName()));
    }
  }
  return emit_first_tensor(fields, give_up);
}

jit::Value* emit_pack(Graph& graph, c10::ArrayRef<jit::Value*> values) {
  if (values.empty()) {
    return graph.insertConstant(c10::IValue());
  }
  return values.size() == 1 ? values[0] : graph.insertNode(graph.createTuple(values))->output();
}

std::vector<jit::Value*> emit_unpack(jit::Value* packed, std::size_t count) {
  Graph& graph = *packed->owningGraph();
  return count > 1 ? graph.insertNode(graph.createTupleUnpack(packed))->outputs().vec() : std::vector(count, packed);
}

jit::Value* emit_device_of(jit::Value* tensor) {
  Graph& graph = *tensor->owningGraph();
  return graph.insertNode(graph.create(prim::device, {tensor}))->output()->setType(c10::DeviceObjType::get());
}

}  // namespace cleave
