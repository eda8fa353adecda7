#include "export/pytree.h"

#include <algorithm>
#include <sstream>

#include "support/fail.h"
#include "support/text.h"

namespace cleave::exported {
namespace {

using Kind = Pytree::Kind;

/// The keys in a container's context, or nothing if it has none that TorchScript can use.
std::optional<std::vector<c10::IValue>> keys_in(const Json& stored, std::size_t count) {
  Json context = stored.is_string() ? Json::parse(stored.get<std::string>(), nullptr, false) : stored;
  if (context.is_object() && context.contains("dict_context")) {  // A defaultdict.
    context = Json(context["dict_context"]);
  }
  if (context.is_array() && !context.empty() && context[0].is_array()) {  // A dataclass: its fields, and the None ones.
    context = Json(context[0]);
  }
  if (!context.is_array() || context.size() != count) {
    return std::nullopt;
  }
  if (std::ranges::all_of(context, &Json::is_string)) {
    return c10::fmap<c10::IValue>(context.get<std::vector<std::string>>());
  }
  if (std::ranges::all_of(context, &Json::is_number_integer)) {
    return c10::fmap<c10::IValue>(context.get<std::vector<std::int64_t>>());
  }
  return std::nullopt;
}

Pytree read_subtree(const JsonView& json, const JsonView& graph_module, std::size_t& leaves) {
  const std::optional<JsonView> type = json.find("type");
  if (!type) {
    return {.leaf = leaves++};
  }
  const std::string name = type->text();
  Pytree tree{.kind = name.ends_with("list") || name.ends_with(".deque") ? Kind::kList : Kind::kTuple};
  for (const JsonView& child : json["children_spec"].items()) {
    tree.keys.emplace_back(std::ssize(tree.children));
    tree.children.push_back(read_subtree(child, graph_module, leaves));
  }
  const std::optional<JsonView> context = json.find("context");
  if (name == "collections.namedtuple") {
    const std::string own = json["context"].text();
    const std::vector<std::string> fields = graph_module["treespec_namedtuple_fields"][own]["field_names"].texts();
    if (fields.size() != tree.children.size() || !std::ranges::all_of(fields, is_identifier)) {
      fail("the named tuple {} has other fields than its class", own);
    }
    tree.kind = Kind::kNamedTuple;
    tree.name = is_identifier(own.substr(own.rfind('.') + 1)) ? own.substr(own.rfind('.') + 1) : "Fields";
    tree.keys = c10::fmap<c10::IValue>(fields);
  } else if (const auto keys = context ? keys_in(context->raw(), tree.children.size()) : std::nullopt) {
    tree.kind = Kind::kDict;
    tree.keys = *keys;
  } else if (lower_case(name).ends_with("dict")) {
    fail("its signature has a dict whose keys are not all strings or all ints\n  use keys of one of those types");
  }
  return tree;
}

c10::TypePtr key_type(const Pytree& dict) {
  return dict.keys.empty() ? c10::StringType::get() : dict.keys[0].type();
}

/// The type of one container whose children have these types.
c10::TypePtr container_type(const Pytree& tree, const std::vector<c10::TypePtr>& children, jit::CompilationUnit& unit) {
  if (tree.kind == Kind::kTuple) {
    return c10::TupleType::create(children);
  }
  if (tree.kind == Kind::kNamedTuple) {
    const c10::TupleTypePtr type = c10::TupleType::createNamed(
        unit.mangle(c10::QualifiedName("__torch__.exported", tree.name)), c10::fmap(tree.keys, text_of_key), children);
    unit.register_type(type);
    return type;
  }
  std::ostringstream why;
  const std::optional<c10::TypePtr> element =
      children.empty() ? c10::TensorType::get() : c10::unifyTypeList(children, why, /*default_to_union=*/true);
  if (!element) {
    fail("its signature has a list or a dict whose items have no common type\n  use a tuple there");
  }
  return tree.kind == Kind::kList ? c10::TypePtr(c10::ListType::create(*element))
                                  : c10::DictType::create(key_type(tree), *element);
}

}  // namespace

Pytree read_pytree(const JsonView& spec, const JsonView& graph_module, std::size_t leaves) {
  const Json document = parse_json(spec.text(), "signature");
  const std::vector<JsonView> parts = JsonView(document, spec.place()).items();
  if (parts.size() != 2 || read_integer(parts[0]) != 1) {
    fail("{} has an unknown version", spec.place());
  }
  std::size_t count = 0;
  Pytree tree = read_subtree(parts[1], graph_module, count);
  if (count != leaves) {
    fail("{} has {} values, and the graph {}", spec.place(), count, leaves);
  }
  return tree;
}

std::string text_of_key(const c10::IValue& key) {
  return key.isString() ? key.toStringRef() : std::to_string(key.toInt());
}

c10::TypePtr type_of(const Pytree& tree, const std::vector<c10::TypePtr>& leaves, jit::CompilationUnit& unit) {
  if (tree.kind == Kind::kLeaf) {
    return leaves[tree.leaf];
  }
  return container_type(tree, c10::fmap(tree.children, [&](const Pytree& each) { return type_of(each, leaves, unit); }),
                        unit);
}

jit::Value* emit_tree(jit::Graph& graph, const Pytree& tree, const std::vector<jit::Value*>& leaves,
                      jit::CompilationUnit& unit) {
  if (tree.kind == Kind::kLeaf) {
    return leaves[tree.leaf];
  }
  const std::vector<jit::Value*> items =
      c10::fmap(tree.children, [&](const Pytree& each) { return emit_tree(graph, each, leaves, unit); });
  const c10::TypePtr type = container_type(tree, c10::fmap(items, [](jit::Value* each) { return each->type(); }), unit);
  if (tree.kind == Kind::kList) {
    return graph.insertNode(graph.createList(type->containedType(0), items))->output();
  }
  if (tree.kind == Kind::kDict) {
    const auto keys = c10::fmap(tree.keys, [&](const c10::IValue& key) { return graph.insertConstant(key); });
    return graph.insertNode(graph.createDict(type->containedType(0), type->containedType(1), keys, items))->output();
  }
  const c10::TupleTypePtr named = tree.kind == Kind::kNamedTuple ? type->expect<c10::TupleType>() : nullptr;
  return graph.insertNode(graph.createTuple(items, named))->output();
}

c10::IValue build_tree(const Pytree& tree, const std::vector<c10::IValue>& leaves) {
  if (tree.kind == Kind::kLeaf) {
    return leaves[tree.leaf];
  }
  std::vector<c10::IValue> items =
      c10::fmap(tree.children, [&](const Pytree& each) { return build_tree(each, leaves); });
  if (tree.kind != Kind::kDict) {
    return c10::ivalue::Tuple::create(std::move(items));  // Binding gives it the type that the method declares.
  }
  c10::impl::GenericDict dict(key_type(tree), c10::AnyType::get());
  for (std::size_t i = 0; i < items.size(); ++i) {
    dict.insert(tree.keys[i], items[i]);
  }
  return dict;
}

}  // namespace cleave::exported
