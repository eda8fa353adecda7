#include "export/bindings.h"

#include <map>

#include "export/arithmetic.h"
#include "ir/values.h"
#include "support/fail.h"

namespace cleave::exported {
namespace {

/// The type of a symbolic number with this tag, or null for any other tag.
c10::TypePtr symbolic_type(const std::string& tag) {
  static const std::map<std::string, c10::TypePtr> kTypes{{"as_sym_int", c10::IntType::get()},
                                                          {"as_sym_float", c10::FloatType::get()},
                                                          {"as_sym_bool", c10::BoolType::get()}};
  const auto found = kTypes.find(tag);
  return found == kTypes.end() ? nullptr : found->second;
}

}  // namespace

bool is_eligible_for_autocast(at::ScalarType dtype) {
  return c10::isFloatingType(dtype) && dtype != at::kDouble;
}

std::optional<c10::IValue> read_constant(const Tagged& argument) {
  using Read = c10::IValue (*)(const JsonView&);
  static const std::map<std::string, Read> kReaders{
      {"as_none", [](const JsonView& /*json*/) { return c10::IValue(); }},
      {"as_bool", [](const JsonView& json) { return c10::IValue(json.flag()); }},
      {"as_int", [](const JsonView& json) { return c10::IValue(read_integer(json)); }},
      {"as_float", [](const JsonView& json) { return c10::IValue(read_real(json)); }},
      {"as_string", [](const JsonView& json) { return c10::IValue(json.text()); }},
      {"as_scalar_type", [](const JsonView& json) { return c10::IValue(read_dtype(json)); }},
      {"as_layout", [](const JsonView& json) { return c10::IValue(read_layout(json)); }},
      {"as_memory_format", [](const JsonView& json) { return c10::IValue(read_memory_format(json)); }},
      {"as_complex", [](const JsonView& json) {
         return c10::IValue(c10::complex<double>(read_real(json["real"]), read_real(json["imag"])));
       }}};
  const auto found = kReaders.find(argument.tag);
  return found == kReaders.end() ? std::nullopt : std::optional(found->second(argument.value));
}

Bindings::Bindings(jit::Graph& graph, const JsonView& source, std::optional<c10::Device> location)
    : graph_(graph), location_(location) {
  const auto metas = source["tensor_values"].pairs([](const JsonView& meta) { return &meta.raw(); });
  metas_.insert(metas.begin(), metas.end());
}

void Bindings::bind_tensor(const JsonView& tensor, jit::Value* value) {
  if (!is_one_tensor(value->type())) {
    fail("{} must be a tensor, and is {}", tensor.place(), value->type()->annotation_str());
  }
  values_[tensor["name"].text()] =
      is_tensor(value->type()) ? value : graph_.insertUncheckedCast(value, c10::TensorType::get());
}

void Bindings::bind(const JsonView& argument, jit::Value* value) {
  const Tagged target = tagged(argument);
  if (target.tag == "as_tensor") {
    bind_tensor(target.value, value);
  } else if (target.tag == "as_optional_tensor") {
    bind(target.value, value);
  } else if (target.tag == "as_tensors" && value->type()->kind() == c10::TypeKind::ListType) {
    const std::vector<JsonView> items = target.value.items();
    jit::Node* unpack = graph_.insertNode(graph_.createListUnpack(value, items.size()));
    for (std::size_t i = 0; i < items.size(); ++i) {
      bind_tensor(items[i], unpack->output(i));
    }
  } else if (const c10::TypePtr type = symbolic_type(target.tag)) {
    if (const std::optional<JsonView> name = target.value.find("as_name")) {
      values_[name->text()] = emit_number_as(value, type);
    }
  } else if (!read_constant(target)) {
    refuse_tag(target);
  }
}

void Bindings::bind_all(const JsonView& arguments, const std::vector<jit::Value*>& values) {
  std::size_t used = 0;
  const auto next = [&] {
    if (used == values.size()) {
      fail("{} has more than {} values", arguments.place(), used);
    }
    return values[used++];
  };
  for (const JsonView& argument : arguments.items()) {
    if (const std::optional<JsonView> list = argument.find("as_tensors")) {
      for (const JsonView& tensor : list->items()) {
        bind_tensor(tensor, next());
      }
    } else if (!values.empty() || !argument.find("as_none")) {  // A region without results returns None.
      bind(argument, next());
    }
  }
  if (used != values.size()) {
    fail("{} has {} values in place of {}", arguments.place(), used, values.size());
  }
}

jit::Value* Bindings::named(const JsonView& name) const {
  const auto found = values_.find(name.text());
  if (found == values_.end()) {
    fail("{} reads '{}', which nothing has made", name.place(), name.text());
  }
  return found->second;
}

jit::Value* Bindings::read(const JsonView& argument, std::optional<at::ScalarType> cast) const {
  return read(tagged(argument), cast);
}

jit::Value* Bindings::read(const Tagged& argument, std::optional<at::ScalarType> cast) const {
  const auto& [tag, json] = argument;
  if (tag == "as_tensor") {
    jit::Value* tensor = named(json["name"]);
    const at::ScalarType own = cast ? read_dtype(meta(json["name"].text())["dtype"]) : at::kDouble;
    return is_eligible_for_autocast(own) && cast && own != *cast ? graph_.insert(aten::to, {tensor, *cast}) : tensor;
  }
  if (tag == "as_name") {
    return named(json);
  }
  if (tag == "as_optional_tensor" || symbolic_type(tag)) {
    return read(json, cast);
  }
  if (tag == "as_device") {
    const c10::Device device = location_ ? *location_ : read_device(json);
    return graph_.insertConstant(device.is_meta() ? c10::Device(c10::kCPU) : device);
  }
  const std::optional<c10::IValue> constant = read_constant(argument);
  if (!constant) {
    refuse_tag(argument);
  }
  return graph_.insertConstant(*constant);
}

std::optional<std::vector<jit::Value*>> Bindings::read_list(const JsonView& argument,
                                                            std::optional<at::ScalarType> cast) const {
  const auto [tag, json] = tagged(argument);
  if (!json.raw().is_array()) {
    return std::nullopt;
  }
  if (!tag.ends_with('s') || tag.ends_with("_lists") || tag == "as_nested_tensors") {
    refuse_tag({tag, json});
  }
  const std::string item_tag = tag.substr(0, tag.size() - 1);  // "as_ints" holds what "as_int" does.
  return c10::fmap(json.items(), [&](const JsonView& item) { return read(Tagged{item_tag, item}, cast); });
}

std::vector<jit::Value*> Bindings::read_items(const JsonView& argument) const {
  std::optional<std::vector<jit::Value*>> items = read_list(argument);
  return items ? *std::move(items) : std::vector{read(argument)};
}

JsonView Bindings::meta(const std::string& tensor) const {
  const auto found = metas_.find(tensor);
  if (found == metas_.end()) {
    fail("the tensor '{}' has no recorded dtype and sizes", tensor);
  }
  return {*found->second, "tensor_values." + tensor};
}

}  // namespace cleave::exported
