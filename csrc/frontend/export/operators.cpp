#include "export/operators.h"

#include <ATen/autocast_mode.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <algorithm>

#include "alias/operators.h"
#include "export/arguments.h"
#include "export/arithmetic.h"
#include "ir/builder.h"
#include "ir/values.h"
#include "support/fail.h"

namespace cleave::exported {
namespace {

using c10::TypeKind;
using Inputs = std::vector<jit::Value*>;

constexpr std::string_view kAten = "torch.ops.aten.";

/// The operator that TorchScript has in place of one of export's.
std::string torchscript_target(const std::string& target) {
  static const std::map<std::string, std::string> kOthers{
      {"sym_size.int", "size.int"},
      {"sym_stride.int", "stride.int"},
      {"sym_numel.default", "numel.default"},
      {"sym_storage_offset.default", "storage_offset.default"},
      {"lift_fresh_copy.default", "clone.default"},
      {"view.dtype", "view_copy.dtype"},  // Saved code would read the dtype's number as a size.
  };
  const auto found = target.starts_with(kAten) ? kOthers.find(target.substr(kAten.size())) : kOthers.end();
  return found == kOthers.end() ? target : std::string(kAten) + found->second;
}

std::optional<JsonView> find_input(const JsonView& node, const std::string& name) {
  for (const JsonView& input : node["inputs"].items()) {
    if (input["name"].text() == name) {
      return input["arg"];
    }
  }
  return std::nullopt;
}

/// What the export recorded of a node's first result, if that is a tensor.
std::optional<JsonView> result_meta(const JsonView& node, const Bindings& bindings) {
  const std::vector<JsonView> outputs = node["outputs"].items();
  const std::vector<std::string> names = outputs.empty() ? std::vector<std::string>() : tensors_in(outputs[0]);
  return names.empty() ? std::nullopt : std::optional(bindings.meta(names[0]));
}

/// Emits an assertion, which must be a branch that raises: TorchScript drops an operator that has no result.
/// Returns false for any other node.
bool emit_assertion(const JsonView& node, std::string_view op, const Bindings& bindings) {
  const std::vector<JsonView> inputs = node["inputs"].items();
  if (op == "_assert_tensor_metadata.default") {
    return true;  // It asserts the export's device. The dtypes follow from those of the arguments, which are checked.
  }
  if (op == "_assert_scalar.default" || op.starts_with("_assert_async.")) {
    const std::optional<JsonView> message = find_input(node, "assert_msg");
    emit_require(emit_number_as(bindings.read(inputs.at(0)["arg"]), c10::BoolType::get()),
                 {message ? (*message)["as_string"].text() : "an assertion of the model failed"});
    return true;
  }
  if (!op.starts_with("sym_constrain_range")) {
    return false;
  }
  jit::Value* size = bindings.read(inputs.at(0)["arg"]);
  const auto require = [&](const char* relation, jit::Value* limit, const char* words) {
    emit_require(emit_arithmetic(relation, {size, limit}),
                 {std::string("a size that depends on the data is "), size, std::string(words), limit});
  };
  if (op.starts_with("sym_constrain_range_for_size")) {
    require("ge", bindings.graph().insertConstant(0), ", and must be at least ");
  }
  if (const std::optional<JsonView> least = find_input(node, "min"); least && !least->find("as_none")) {
    require("ge", bindings.read(*least), ", and must be at least ");
  }
  if (const std::optional<JsonView> most = find_input(node, "max"); most && !most->find("as_none")) {
    require("le", bindings.read(*most), ", and must be at most ");
  }
  return true;
}

/// Reads a node's arguments in the order of its schema, with the defaults that the JSON leaves out.
class ArgumentReader {
 public:
  ArgumentReader(const Bindings& bindings, std::optional<at::ScalarType> cast)
      : bindings_(bindings), graph_(bindings.graph()), cast_(cast) {}

  Inputs read_all(const JsonView& node, const c10::FunctionSchema& schema) {
    std::vector<std::optional<JsonView>> given(schema.arguments().size());
    for (const JsonView& input : node["inputs"].items()) {
      const std::optional<int> at = schema.argumentIndexWithName(input["name"].text());
      if (!at) {
        fail("{} has no argument '{}' in this LibTorch\n  build Cleave with the PyTorch that exported the model",
             schema.name(), input["name"].text());
      }
      given[*at] = input["arg"];
    }
    Inputs inputs;
    for (const c10::Argument& argument : schema.arguments()) {
      const std::optional<JsonView>& json = given[inputs.size()];
      const std::optional<c10::IValue>& fallback = argument.default_value();
      if (json) {
        inputs.push_back(read(*json, argument));
      } else if (fallback) {
        inputs.push_back(read_default(*fallback));
      } else {
        fail("{} lacks the argument '{}' of {}", node.place(), argument.name(), schema.name());
      }
    }
    return inputs;
  }

  /// Python may pass a number for a tensor. If no overload takes the number, it becomes a tensor without dimensions.
  void wrap_numbers(Inputs& inputs, const c10::FunctionSchema& schema) {
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      const TypeKind kind = inputs[i]->type()->kind();
      if (is_one_tensor(schema.arguments()[i].type()) &&
          (kind == TypeKind::IntType || kind == TypeKind::FloatType || kind == TypeKind::BoolType)) {
        const at::ScalarType whole = kind == TypeKind::BoolType ? at::kBool : at::kLong;
        jit::Value* number = kind == TypeKind::BoolType ? emit_number_as(inputs[i], c10::IntType::get()) : inputs[i];
        inputs[i] = graph_.insert(aten::scalar_tensor, {number},
                                  {{"dtype", kind == TypeKind::FloatType ? at::kDouble : whole}});
        may_change_dtype_ = true;
      }
    }
  }

  /// Whether an argument was converted in a way that may give the result another dtype.
  [[nodiscard]] bool may_change_dtype() const { return may_change_dtype_; }

 private:
  jit::Value* read_default(const c10::IValue& value) {
    if (!value.isList()) {
      return graph_.insertConstant(value);
    }
    const Inputs items = c10::fmap(value.toListRef(), [&](const c10::IValue& item) { return read_default(item); });
    return graph_.insertNode(graph_.createList(value.toList().elementType(), items))->output();
  }

  jit::Value* read(const JsonView& json, const c10::Argument& argument) {
    const bool is_optional = argument.type()->kind() == TypeKind::OptionalType;
    const c10::TypePtr type = is_optional ? argument.type()->containedType(0) : argument.type();
    if (type->kind() != TypeKind::ListType || json.find("as_none")) {
      return conform(bindings_.read(json, cast_), type);
    }
    std::optional<Inputs> items = bindings_.read_list(json, cast_);
    if (!items) {  // One number may stand for a list of a fixed length, as in `stride=2`.
      items.emplace(argument.N().value_or(1), bindings_.read(json));
    }
    const c10::TypePtr element = type->containedType(0);
    const Inputs conformed = c10::fmap(*items, [&](jit::Value* item) { return conform(item, element); });
    return graph_.insertNode(graph_.createList(element, conformed))->output();
  }

  jit::Value* conform(jit::Value* value, const c10::TypePtr& type) {
    const TypeKind own = value->type()->kind();
    if (own == TypeKind::BoolType && type->kind() == TypeKind::NumberType) {  // A bool is no Scalar to TorchScript.
      may_change_dtype_ = true;
      return emit_number_as(value, c10::IntType::get());
    }
    const auto is_plain_number = [](TypeKind kind) {
      return kind == TypeKind::IntType || kind == TypeKind::FloatType || kind == TypeKind::BoolType;
    };
    return is_plain_number(own) && is_plain_number(type->kind()) ? emit_number_as(value, type) : value;
  }

  const Bindings& bindings_;
  jit::Graph& graph_;
  std::optional<at::ScalarType> cast_;
  bool may_change_dtype_ = false;
};

/// A node for the call, or null if TorchScript, which picks overloads by their types, finds none with these results.
jit::Node* create_call(jit::Graph& graph, const c10::FunctionSchema& schema, const Inputs& inputs) {
  jit::Node* call = graph.create(c10::Symbol::fromQualString(schema.name()), inputs, schema.returns().size());
  const c10::FunctionSchema* chosen = call->maybeSchema();
  const auto same_type = [](const c10::Argument& a, const c10::Argument& b) { return *a.type() == *b.type(); };
  if (chosen == nullptr || !std::ranges::equal(chosen->returns(), schema.returns(), same_type) ||
      (!call->kind().is_aten() && chosen->overload_name() != schema.overload_name())) {
    call->destroy();
    return nullptr;
  }
  for (std::size_t i = 0; i < schema.returns().size(); ++i) {
    call->output(i)->setType(schema.returns()[i].type());
  }
  return call;
}

/// The items of a list that was just built or unpacked, or else the value itself.
Inputs tensors_of(jit::Value* value) {
  if (value->node()->kind() == prim::ListConstruct) {
    return value->node()->inputs().vec();
  }
  const bool is_unpacked = value->hasUses() && value->uses()[0].user->kind() == prim::ListUnpack;
  return is_unpacked ? value->uses()[0].user->outputs().vec() : Inputs{value};
}

bool writes_to_a_list(const c10::FunctionSchema& schema) {
  for (std::size_t at = 0; at < schema.arguments().size(); ++at) {
    if (schema.arguments()[at].type()->kind() == TypeKind::ListType &&
        schema.is_mutable({c10::SchemaArgType::input, at})) {
      return true;
    }
  }
  return false;
}

/// TorchScript does not see that `_foreach_add_` writes to its list's tensors, and drops it. This emits `_foreach_add`,
/// and a `copy_` for each tensor.
void emit_write_to_list(jit::Graph& graph, const c10::FunctionSchema& schema, const Inputs& inputs) {
  const std::string& name = schema.name();
  if (!name.starts_with("aten::_foreach_") || !name.ends_with('_')) {
    fail("{} writes to a list of tensors, which TorchScript would lose\n  write to each tensor by itself", name);
  }
  const Inputs targets = tensors_of(inputs.at(0));
  jit::Value* results =
      graph.insertNode(graph.create(c10::Symbol::fromQualString(name.substr(0, name.size() - 1)), inputs))->output();
  results->setType(c10::ListType::ofTensors());
  TORCH_CHECK(results->node()->maybeSchema() != nullptr, name, " has no form that returns its results");
  jit::Node* each = graph.insertNode(graph.createListUnpack(results, targets.size()));
  for (std::size_t at = 0; at < targets.size(); ++at) {
    graph.insert(aten::copy_, {targets[at], each->output(at)});
  }
}

}  // namespace

const jit::Value* OperatorEmitter::base_of(const jit::Value* value) const {
  const auto found = bases_.find(value);
  return found == bases_.end() ? value : found->second;
}

void OperatorEmitter::emit(const JsonView& node, Bindings& bindings) {
  const std::string target = node["target"].text();
  const std::string_view op = target.starts_with(kAten) ? std::string_view(target).substr(kAten.size()) : "";
  if (emit_assertion(node, op, bindings)) {
    return;
  }
  const bool reads_a_number = op == "item.default" || op == "_local_scalar_dense.default";
  if (target.starts_with("torch.ops.") && !reads_a_number) {
    emit_call(node, find_schema(torchscript_target(target)), bindings);
    return;
  }
  if (target.starts_with("torch._functorch.")) {
    fail(
        "it uses torch.vmap or another transform of torch.func, which Cleave cannot import\n  write that part out, or "
        "try program.run_decompositions({{}})");
  }
  Inputs operands;
  for (const JsonView& input : node["inputs"].items()) {
    std::ranges::copy(bindings.read_items(input["arg"]), std::back_inserter(operands));
  }
  // Binding converts a tensor with one element to the kind of number that was exported.
  bindings.bind_all(node["outputs"], {reads_a_number ? operands.at(0) : emit_arithmetic(target, operands)});
}

void OperatorEmitter::emit_call(const JsonView& node, const c10::FunctionSchema& schema, Bindings& bindings) {
  jit::Graph& graph = bindings.graph();
  ArgumentReader reader(bindings, autocast_dtype(node, schema, bindings));
  Inputs inputs = reader.read_all(node, schema);
  jit::Value* const first = inputs.empty() ? nullptr : inputs[0];

  const std::vector<const jit::Value*> targets = written(schema, inputs);
  if (std::ranges::any_of(targets, [&](const jit::Value* each) { return reinterpreted_.contains(each); })) {
    fail(
        "{} writes to a tensor that is also viewed with another dtype, which TorchScript cannot express\n"
        "  clone the tensor before that view",
        schema.name());
  }
  const bool hides_write =
      std::ranges::any_of(targets, [&](const jit::Value* each) { return context.outside_no_grad.contains(each); });
  if (hides_write) {
    for (jit::Value*& input : inputs) {
      input = emit_map(input, [&](jit::Value* tensor) { return graph.insert(aten::detach, {tensor}); });
    }
  }

  if (writes_to_a_list(schema)) {
    emit_write_to_list(graph, schema, inputs);
    return;
  }
  jit::Node* call = create_call(graph, schema, inputs);
  if (call == nullptr) {
    reader.wrap_numbers(inputs, schema);
    call = create_call(graph, schema, inputs);
  }
  if (call == nullptr) {
    fail("TorchScript cannot call {} with the arguments at {}\n  write that operation in another way",
         node["target"].text(), node.place());
  }
  Inputs results = graph.insertNode(call)->outputs().vec();

  const bool returns_a_tensor = results.size() == 1 && is_tensor(results[0]->type());
  const bool is_in_place = returns_a_tensor && first != nullptr && schema.is_mutable({c10::SchemaArgType::input, 0});
  if (const auto meta = reader.may_change_dtype() ? result_meta(node, bindings) : std::nullopt;
      meta && returns_a_tensor && targets.empty()) {
    results[0] = graph.insert(aten::to, {results[0], read_dtype((*meta)["dtype"])});
  }
  if (hides_write && is_in_place) {
    results[0] = first;
  }
  const std::vector<JsonView> outputs = node["outputs"].items();
  if (!results.empty() && outputs.size() != results.size()) {
    fail("{} has {} results in place of {}", node.place(), outputs.size(), results.size());
  }
  const bool reinterprets = node["target"].text() == "torch.ops.aten.view.dtype";
  for (std::size_t i = 0; i < results.size(); ++i) {
    bindings.bind(outputs[i], results[i]);
    if (first != nullptr && (reinterprets || schema.returns()[i].alias_info() != nullptr)) {
      for (const jit::Value* view : bindings.read_items(outputs[i])) {
        bases_[view] = base_of(first);
      }
    }
  }
  if (reinterprets) {
    reinterpreted_.insert(base_of(first));
  }
  protect_hidden_aliases(call, targets);
}

/// TorchScript takes a write for dead if it shows only through an alias that no schema declares, as that of a dropout
/// in eval mode. So this notes such aliases, and gives each write to one a use.
void OperatorEmitter::protect_hidden_aliases(jit::Node* call, const std::vector<const jit::Value*>& targets) {
  for (std::size_t at = 0; at < call->inputs().size(); ++at) {
    if (holds_tensors(call->input(at)->type()) && secretly_aliases(call, at)) {
      for (const jit::Value* tensor : tensors_of(call->input(at))) {
        hidden_aliases_.insert(base_of(tensor));
      }
      for (jit::Value* result : call->outputs()) {
        std::ranges::copy(tensors_of(result), std::inserter(hidden_aliases_, hidden_aliases_.end()));
      }
    }
  }
  for (jit::Value* input : call->inputs()) {
    if (std::ranges::count(targets, base_of(input)) > 0 && hidden_aliases_.contains(base_of(input))) {
      emit_keep_alive(input);
    }
  }
}

std::vector<const jit::Value*> OperatorEmitter::written(const c10::FunctionSchema& schema, const Inputs& inputs) const {
  std::vector<const jit::Value*> bases;
  if (!schema.is_mutable()) {
    return bases;
  }
  const auto op = c10::Dispatcher::singleton().findSchema(schema.operator_name());
  if (op && op->hasTag(at::Tag::inplace_view)) {  // As `unsqueeze_`, it changes the sizes and none of the data.
    return bases;
  }
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    if (schema.is_mutable({c10::SchemaArgType::input, i})) {
      for (const jit::Value* tensor : tensors_of(inputs[i])) {
        bases.push_back(base_of(tensor));
      }
    }
  }
  return bases;
}

/// Autocast converts an operator's floating inputs to one dtype, which is then that of its result. The export has
/// recorded the result's, so no table of operators is needed. Returns nothing if autocast leaves the node alone.
std::optional<at::ScalarType> OperatorEmitter::autocast_dtype(const JsonView& node, const c10::FunctionSchema& schema,
                                                              const Bindings& bindings) const {
  const std::optional<JsonView> result = context.autocast.empty() ? std::nullopt : result_meta(node, bindings);
  if (!result) {
    return std::nullopt;
  }
  const auto enabled = context.autocast.find(read_device((*result)["device"]).type());
  const at::ScalarType dtype = read_dtype((*result)["dtype"]);
  if (enabled == context.autocast.end() || !enabled->second || !is_eligible_for_autocast(dtype)) {
    return std::nullopt;
  }
  const auto op = c10::Dispatcher::singleton().findSchema(schema.operator_name());
  if (schema.name() == "aten::einsum" ||
      (op && op->hasKernelForDispatchKey(at::autocast::get_autocast_dispatch_key_from_device_type(enabled->first)))) {
    return dtype;
  }
  std::vector<at::ScalarType> given;
  for (const JsonView& input : node["inputs"].items()) {
    for (const std::string& name : tensors_in(input["arg"])) {
      given.push_back(read_dtype(bindings.meta(name)["dtype"]));
    }
  }
  if (std::ranges::any_of(given, is_eligible_for_autocast) && std::ranges::count(given, dtype) == 0 &&
      !find_input(node, "dtype")) {
    fail(
        "autocast changes dtypes inside {}, where Cleave cannot see how\n  write the casts out, with "
        "program.run_decompositions({{}})",
        schema.name());
  }
  return std::nullopt;
}

}  // namespace cleave::exported
