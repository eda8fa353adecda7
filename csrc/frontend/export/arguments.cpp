#include "export/arguments.h"

#include <ATen/ops/empty.h>

#include <algorithm>

#include "ir/values.h"
#include "support/fail.h"
#include "support/text.h"

namespace cleave::exported {
namespace {

c10::TypePtr leaf_type(const JsonView& spec) {
  const Tagged leaf = tagged(spec);
  if (leaf.tag == "as_tensor") {
    return c10::TensorType::get();
  }
  if (leaf.tag == "as_sym_int") {
    return c10::IntType::get();
  }
  const std::optional<c10::IValue> constant = read_constant(leaf);
  if (!constant) {
    refuse_tag(leaf);
  }
  return constant->type();
}

class Unpacker {
 public:
  Unpacker(jit::Graph& graph, Arguments& arguments, const std::vector<c10::TypePtr>& types, jit::CompilationUnit& unit)
      : graph_(graph), arguments_(arguments), types_(types), unit_(unit) {}

  void unpack(const Pytree& tree, jit::Value* value, const std::string& name) {
    if (tree.kind == Pytree::Kind::kLeaf) {
      arguments_.leaves[tree.leaf].name = name;
      arguments_.leaves[tree.leaf].value = value;
      return;
    }
    const bool is_tuple = value->type()->kind() == c10::TypeKind::TupleType;
    const std::vector<jit::Value*> items =
        is_tuple ? graph_.insertNode(graph_.createTupleUnpack(value))->outputs().vec() : items_of(tree, value, name);
    for (std::size_t i = 0; i < items.size(); ++i) {
      const std::string key = text_of_key(tree.keys[i]);
      const std::string inner = fmt::format("{}[{}]", name, tree.keys[i].isString() ? "'" + key + "'" : key);
      unpack(tree.children[i], narrowed(items[i], tree.children[i], inner), inner);
    }
  }

 private:
  /// The items of a list or a dict, once it is known to have those that were exported.
  std::vector<jit::Value*> items_of(const Pytree& tree, jit::Value* value, const std::string& name) {
    jit::Value* length = graph_.insert(aten::len, {value});
    emit_require(graph_.insert(aten::eq, {length, std::ssize(tree.keys)}),
                 {name + " has ", length, fmt::format(" items, and the model was exported for {}", tree.keys.size())});
    std::vector<jit::Value*> items;
    std::vector<jit::Value*> keys;
    for (const c10::IValue& key : tree.keys) {
      keys.push_back(graph_.insertConstant(key));
      if (tree.kind == Pytree::Kind::kDict) {
        emit_require(graph_.insert(aten::__contains__, {value, key}),
                     {fmt::format("{} lacks the key '{}', which the model was exported with", name, text_of_key(key))});
      }
      items.push_back(graph_.insert(aten::__getitem__, {value, key}));
    }
    if (tree.kind == Pytree::Kind::kDict && keys.size() > 1) {  // The model may have gone through them in order.
      jit::Value* order = graph_.insertNode(graph_.createList(keys[0]->type(), keys))->output();
      emit_require(graph_.insert(aten::eq, {graph_.insert(aten::keys, {value}), order}),
                   {name + " has its keys in another order than the model was exported with, which is ", order});
    }
    return items;
  }

  /// The items of a mixed list or dict have a union as their type. Casts one to the type that it was exported with.
  jit::Value* narrowed(jit::Value* item, const Pytree& tree, const std::string& name) {
    if (!item->type()->isUnionType()) {
      return item;
    }
    const c10::TypePtr type = type_of(tree, types_, unit_);
    emit_require(graph_.insertNode(graph_.createIsInstance(item, {type}))->output(),
                 {fmt::format("{} must be {}, as it was when the model was exported", name, type->annotation_str())});
    return type->kind() == c10::TypeKind::NoneType ? graph_.insertConstant(c10::IValue())
                                                   : graph_.insertUncheckedCast(item, type);
  }

  jit::Graph& graph_;
  Arguments& arguments_;
  const std::vector<c10::TypePtr>& types_;
  jit::CompilationUnit& unit_;
};

/// The exported name of the argument at `index`, or a made-up one if TorchScript could not use that.
std::string argument_name(const std::vector<std::string>& names, std::size_t index,
                          const std::vector<c10::Argument>& taken) {
  std::string name = index < names.size() && is_identifier(names[index]) ? names[index] : fmt::format("arg{}", index);
  while (name == "self" || std::ranges::count(taken, name, &c10::Argument::name) > 0) {
    name += '_';
  }
  return name;
}

/// A size, or the one that a symbolic size had in the export's example.
std::int64_t hinted_size(const JsonView& size) {
  const Tagged value = tagged(size);
  if (value.tag != "as_expr") {
    return read_integer(value.value);
  }
  constexpr std::int64_t kWithoutHint = 2;
  const std::optional<JsonView> hint = value.value.find("hint");
  return hint ? read_integer(tagged(*hint).value) : kWithoutHint;
}

}  // namespace

void emit_require(jit::Value* holds, const std::vector<jit::NamedValue>& parts) {
  jit::Graph& graph = *holds->owningGraph();
  jit::Node* branch = graph.insertNode(graph.create(prim::If, {holds}, 0));
  branch->addBlock();
  const jit::WithInsertPoint guard(branch->addBlock());
  jit::Value* message = parts[0].value(graph);
  if (parts.size() > 1) {
    std::vector<jit::Value*> inputs{graph.insertConstant(replaced(std::string(parts.size(), '.'), ".", "{}")), message};
    for (const jit::NamedValue& part : c10::ArrayRef(parts).slice(1)) {
      inputs.push_back(part.value(graph));
    }
    message = graph.insertNode(graph.create(aten::format, inputs))->output()->setType(c10::StringType::get());
  }
  graph.insertNode(graph.create(prim::RaiseException, {message, graph.insertConstant(c10::IValue())}, 0));
}

Arguments emit_arguments(jit::Graph& graph, const JsonView& graph_module, const std::vector<JsonView>& specs,
                         jit::CompilationUnit& unit) {
  const std::vector<JsonView> calls = graph_module["module_call_graph"].items();
  if (calls.empty()) {
    fail("it has no signature");
  }
  const JsonView signature = calls[0]["signature"];
  const Pytree call = read_pytree(signature["in_spec"], graph_module, specs.size());
  if (call.children.size() != 2) {
    fail("its signature is no pair of arguments and keywords");
  }
  const std::optional<JsonView> listed = signature.find("forward_arg_names");
  std::vector<std::string> names = listed ? listed->texts() : std::vector<std::string>();
  const std::size_t positional = call.children[0].children.size();
  names.resize(positional);
  Arguments arguments{.declared = {}, .trees = call.children[0].children, .leaves = {}};
  for (std::size_t i = 0; i < call.children[1].children.size(); ++i) {
    names.push_back(text_of_key(call.children[1].keys[i]));
    arguments.trees.push_back(call.children[1].children[i]);
  }
  for (const JsonView& spec : specs) {
    arguments.leaves.push_back({spec});
  }

  const std::vector<c10::TypePtr> types = c10::fmap(specs, leaf_type);
  Unpacker unpacker(graph, arguments, types, unit);
  for (std::size_t i = 0; i < arguments.trees.size(); ++i) {
    const std::string name = argument_name(names, i, arguments.declared);
    const c10::TypePtr type = type_of(arguments.trees[i], types, unit);
    arguments.declared.emplace_back(name, type, std::nullopt, std::nullopt, /*kwarg_only=*/i >= positional);
    unpacker.unpack(arguments.trees[i], graph.addInput(name)->setType(type), name);
  }
  if (std::ranges::count(arguments.leaves, nullptr, &Leaf::value) > 0) {
    fail("its signature is no pair of arguments and keywords");
  }
  return arguments;
}

std::vector<c10::IValue> hinted_arguments(const Arguments& arguments, const JsonView& source,
                                          const Bindings& bindings) {
  std::vector<c10::IValue> leaves;
  for (const Leaf& leaf : arguments.leaves) {
    const Tagged spec = tagged(leaf.spec);
    if (spec.tag == "as_tensor") {
      const JsonView meta = bindings.meta(spec.value["name"].text());
      leaves.emplace_back(at::empty(list_of(hinted_size)(meta["sizes"]),
                                    at::TensorOptions(at::kMeta).dtype(read_dtype(meta["dtype"]))));
    } else if (spec.tag == "as_sym_int") {
      leaves.emplace_back(hinted_size(source["sym_int_values"][spec.value["as_name"].text()]));
    } else {
      leaves.push_back(read_constant(spec).value_or(c10::IValue()));
    }
  }
  return c10::fmap(arguments.trees, [&](const Pytree& tree) { return build_tree(tree, leaves); });
}

}  // namespace cleave::exported
