#include "io/example_json.h"

#include <ATen/ops/empty_strided.h>
#include <ATen/ops/zeros.h>

#include <cmath>

#include "analysis/values.h"
#include "core/fail.h"
#include "io/inputs.h"
#include "io/json.h"

namespace cleave {
namespace {

Json outline(const c10::IValue& value) {
  if (value.isTensor() && value.toTensor().defined() && is_plain(value.toTensor())) {
    const at::Tensor& tensor = value.toTensor();
    Json json{{"dtype", c10::getDtypeNames(tensor.scalar_type()).first}, {"shape", tensor.sizes().vec()}};
    if (!tensor.is_contiguous()) {
      json["strides"] = tensor.strides().vec();
    }
    return json;
  }
  Json items = Json::array();
  if (value.isList() || value.isTuple()) {
    std::ranges::transform(items_of(value), std::back_inserter(items), outline);
    return items;
  }
  if (value.isGenericDict()) {
    for (const auto& entry : value.toGenericDict()) {
      items.push_back(Json::array({outline(entry.key()), outline(entry.value())}));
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

at::Tensor stand_in_tensor(const JsonView& json) {
  json.allow_only({"dtype", "shape", "strides"});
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
  const std::optional<JsonView> entries = json.find("dict");
  if (!entries) {
    return stand_in_tensor(json);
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

std::string outline_example(const Inputs& example) {
  Json arguments = Json::array();
  for (const c10::IValue& value : example) {
    if (!value.isModule()) {
      arguments.push_back(outline(value));
    }
  }
  return arguments.dump(-1, ' ', /*ensure_ascii=*/false, Json::error_handler_t::replace);
}

Inputs stand_in_example(const std::string& outline) {
  const Json document = parse_json(outline, "example");
  return list_of(stand_in)({document, "arguments"});
}

}  // namespace cleave
