#include "frontend/example_json.h"

#include <ATen/ops/empty_strided.h>
#include <ATen/ops/zeros.h>

#include <cmath>

#include "frontend/inputs.h"
#include "ir/values.h"
#include "support/fail.h"
#include "support/json.h"

namespace cleave {
namespace {

Json outline_tensor(const at::Tensor& tensor) {
  if (!is_plain(tensor)) {
    return {{"host_only", tensor.defined() && !tensor.is_nested()}, {"opaque", "a sparse, quantized or nested tensor"}};
  }
  Json json{{"dtype", c10::getDtypeNames(tensor.scalar_type()).first}};
  if (tensor.requires_grad()) {
    json["requires_grad"] = true;
  }
  json["shape"] = tensor.sizes().vec();
  if (!tensor.is_contiguous()) {
    json["strides"] = tensor.strides().vec();
  }
  return json;
}

bool has_numbers(const c10::IValue& value) {
  if (value.isGenericDict()) {
    const c10::impl::GenericDict dict = value.toGenericDict();
    return std::any_of(dict.begin(), dict.end(),
                       [](const auto& entry) { return has_numbers(entry.key()) || has_numbers(entry.value()); });
  }
  return value.isList() || value.isTuple() ? std::ranges::any_of(items_of(value), has_numbers) : value.isScalar();
}

/// Whether a value may be user data: a string, or a list or dict of numbers (tokens). A tuple is mostly a size.
bool is_private(const c10::IValue& value, const std::vector<c10::IValue>& public_values) {
  if (!value.isString() && !((value.isList() || value.isGenericDict()) && has_numbers(value))) {
    return false;
  }
  return std::ranges::none_of(
      public_values, [&](const c10::IValue& each) { return each.tagKind() == value.tagKind() && each == value; });
}

Json outline(const c10::IValue& value, const std::vector<c10::IValue>& public_values, bool marks_lists) {
  if (value.isTensor()) {
    return outline_tensor(value.toTensor());
  }
  if (is_private(value, public_values)) {
    return {{"opaque", value.isString() ? "a text" : "a list or a dict with numbers"}};
  }
  Json items = Json::array();
  if (value.isList() || value.isTuple()) {
    for (const c10::IValue& item : items_of(value)) {
      items.push_back(outline(item, public_values, marks_lists));
    }
    return marks_lists && value.isList() ? Json{{"list", items}} : items;
  }
  if (value.isGenericDict()) {
    for (const auto& entry : value.toGenericDict()) {
      items.push_back(Json::array(
          {outline(entry.key(), public_values, marks_lists), outline(entry.value(), public_values, marks_lists)}));
    }
    return {{"dict", items}};
  }
  return value.isNone()                                        ? Json()
         : value.isBool()                                      ? Json(value.toBool())
         : value.isInt()                                       ? Json(value.toInt())
         : value.isDouble() && std::isfinite(value.toDouble()) ? Json(value.toDouble())
         : value.isString()                                    ? Json(value.toStringRef())
                                                               : Json{{"opaque", describe(value)}};
}

void note_form(const Json& json, ArgumentForm& form) {
  if (json.is_object()) {
    form.is_host_only |= json.contains("host_only") && json["host_only"] == true;
    form.is_expanded |= json.contains("strides") && std::count(json["strides"].begin(), json["strides"].end(), 0) > 0;
  }
  if (json.is_structured()) {
    for (const Json& item : json) {
      note_form(item, form);
    }
  }
}

void count_elements(const Json& json, std::vector<std::int64_t>& counts) {
  constexpr double kMost = 1e18;  // An edited outline may have any number.
  if (json.is_object() && json.contains("shape")) {
    double count = 1;
    for (const Json& size : json["shape"]) {
      count = std::clamp(count * (size.is_number() ? size.get<double>() : 0), 0.0, kMost);
    }
    counts.push_back(static_cast<std::int64_t>(count));
  } else if (json.is_object() && json.contains("host_only")) {
    counts.push_back(INT64_MAX);
  } else if (json.is_structured()) {
    for (const Json& item : json) {
      count_elements(item, counts);
    }
  }
}

/// Calls `visit` on each object in a document, from the outside in.
void for_each_object(const Json& json, const std::function<void(const Json&)>& visit) {
  if (json.is_object()) {
    visit(json);
  }
  if (json.is_structured()) {
    for (const Json& item : json) {
      for_each_object(item, visit);
    }
  }
}

at::Tensor stand_in_tensor(const JsonView& json) {
  json.allow_only({"dtype", "requires_grad", "shape", "strides"});
  const at::ScalarType dtype = parse_dtype(json.place(), json["dtype"].text());
  const std::optional<JsonView> strides = json.find("strides");
  const std::vector<std::int64_t> sizes = json["shape"].counts();
  if (!strides) {
    require_room(json.place(), {sizes, dtype});
    return at::zeros(sizes, dtype);
  }
  at::Tensor tensor = at::empty_strided(sizes, strides->counts(), dtype);
  require_room(json.place(), {{static_cast<std::int64_t>(tensor.storage().nbytes())}, at::kByte});
  std::fill_n(static_cast<char*>(tensor.data_ptr()), tensor.storage().nbytes(), 0);  // Its elements may overlap.
  return tensor;
}

c10::IValue stand_in(const JsonView& json) {
  const Json& raw = json.raw();
  if (raw.is_array()) {
    return c10::ivalue::Tuple::create(list_of(stand_in)(json));  // Binding gives it the type that the method declares.
  }
  if (!raw.is_object()) {
    return raw.is_null()             ? c10::IValue()
           : raw.is_boolean()        ? c10::IValue(json.flag())
           : raw.is_number_integer() ? c10::IValue(raw.get<std::int64_t>())
           : raw.is_number()         ? c10::IValue(json.number())
                                     : c10::IValue(json.text());
  }
  if (const std::optional<JsonView> opaque = json.find("opaque")) {
    fail("the example had {}, which a plan does not record", opaque->text());
  }
  if (json.find("keyword")) {
    return json.find("value") ? stand_in(json["value"]) : c10::IValue();
  }
  if (const std::optional<JsonView> items = json.find("list")) {
    c10::impl::GenericList list(c10::AnyType::get());
    for (const JsonView& item : items->items()) {
      list.push_back(stand_in(item));
    }
    return list;
  }
  const std::optional<JsonView> entries = json.find("dict");
  if (!entries) {
    const std::optional<JsonView> requires_grad = json.find("requires_grad");
    return stand_in_tensor(json).set_requires_grad(requires_grad && requires_grad->flag());
  }
  c10::impl::GenericDict dict(c10::AnyType::get(), c10::AnyType::get());
  for (const Inputs& pair : list_of(list_of(stand_in))(*entries)) {
    if (pair.size() != 2) {
      fail("{} must hold pairs of a key and a value", entries->place());
    }
    dict.insert(pair[0], pair[1]);
  }
  return dict;
}

}  // namespace

std::string outline_example(const Inputs& example, const std::vector<c10::IValue>& public_values,
                            const std::optional<std::vector<std::string>>& keywords) {
  Json arguments = Json::array();
  for (const c10::IValue& value : example) {
    if (!value.isModule()) {
      const std::string keyword = keywords ? keywords->at(arguments.size()) : "";
      const Json own = outline(value, public_values, keywords.has_value());
      arguments.push_back(keyword.empty() ? own : Json{{"keyword", keyword}, {"value", own}});
    }
  }
  return arguments.dump(-1, ' ', /*ensure_ascii=*/false, Json::error_handler_t::replace);
}

Inputs stand_in_example(const std::string& outline) {
  const Json document = parse_json(outline, "example");
  return list_of(stand_in)({document, "arguments"});
}

std::vector<std::int64_t> elements_in(const std::string& outline) {
  std::vector<std::int64_t> counts;
  count_elements(parse_json(outline, "example"), counts);
  return counts;
}

std::vector<std::vector<std::int64_t>> shapes_in(const std::string& outline) {
  std::vector<std::vector<std::int64_t>> shapes;
  for_each_object(parse_json(outline, "example"), [&](const Json& object) {
    if (object.contains("shape")) {
      shapes.push_back(JsonView(object["shape"], "shape").counts());
    }
  });
  return shapes;
}

bool is_complete(const std::string& outline) {
  bool has_gap = false;
  for_each_object(parse_json(outline, "example"),
                  [&](const Json& object) { has_gap = has_gap || object.contains("opaque"); });
  return !has_gap;
}

std::vector<ArgumentForm> forms_in(const std::string& outline) {
  std::vector<ArgumentForm> forms;
  for (const Json& argument : parse_json(outline, "example")) {
    note_form(argument, forms.emplace_back());
  }
  return forms;
}

}  // namespace cleave
