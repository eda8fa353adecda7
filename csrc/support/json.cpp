#include "support/json.h"

#include <cmath>

#include "support/fail.h"
#include "support/text.h"

namespace cleave {

std::string format_json(const Json& json, const std::vector<std::string>& in_rows, bool in_ascii) {
  const auto dump = [&](const Json& value, int indent) {
    return value.dump(indent, ' ', in_ascii, Json::error_handler_t::replace);
  };
  if (in_rows.empty()) {
    return dump(json, 2) + "\n";
  }
  std::string text;
  for (const auto& [key, value] : json.items()) {
    text += fmt::format("{}\n  {}: ", text.empty() ? "{" : ",", dump(key, -1));
    if (value.empty() || std::ranges::count(in_rows, key) == 0) {
      text += replaced(dump(value, 2), "\n", "\n  ");
      continue;
    }
    for (const Json& row : value) {
      text += (&row == &value.front() ? "[\n    " : ",\n    ") + dump(row, -1);
    }
    text += "\n  ]";
  }
  return text + "\n}\n";
}

Json object_of(std::vector<std::pair<std::string, Json>> entries) {
  Json::object_t object;
  object.reserve(entries.size());
  for (auto& [key, value] : entries) {
    object.emplace_back(std::move(key), std::move(value));
  }
  return object;
}

void JsonView::expect(bool holds, std::string_view wanted) const {
  if (!holds) {
    fail("{} must be {}, and is {}", place_, wanted,
         json_->is_structured() ? fmt::format("an {}", json_->type_name()) : std::string(trimmed(format_json(*json_))));
  }
}

JsonView JsonView::operator[](const std::string& key) const {
  std::optional<JsonView> found = find(key);
  if (!found) {
    fail("{} lacks the key '{}'", place_, key);
  }
  return *std::move(found);
}

std::optional<JsonView> JsonView::find(const std::string& key) const {
  expect(json_->is_object(), "an object");
  const auto found = json_->find(key);
  return found == json_->end() || found->is_null() ? std::nullopt : std::optional(JsonView(*found, place_ + "." + key));
}

std::vector<std::string> JsonView::keys() const {
  expect(json_->is_object(), "an object");
  std::vector<std::string> result;
  for (const auto& item : json_->items()) {
    result.push_back(item.key());
  }
  return result;
}

void JsonView::allow_only(const std::vector<std::string>& keys) const {
  for (const std::string& key : this->keys()) {
    if (std::ranges::count(keys, key) == 0 && key != "$schema") {
      fail("{} has the unknown key '{}'\n  the nearest is '{}'", place_, key, nearest(key, keys).front());
    }
  }
}

std::vector<JsonView> JsonView::items() const {
  expect(json_->is_array(), "an array");
  std::vector<JsonView> result;
  for (const Json& item : *json_) {
    result.emplace_back(item, fmt::format("{}[{}]", place_, result.size()));
  }
  return result;
}

std::string JsonView::text() const {
  expect(json_->is_string(), "a string");
  return json_->get<std::string>();
}

std::string JsonView::word() const {
  return lower_case(trimmed(text()));
}

std::vector<std::string> JsonView::texts() const {
  return list_of(&JsonView::text)(*this);
}

bool JsonView::flag() const {
  expect(json_->is_boolean(), "true or false");
  return json_->get<bool>();
}

double JsonView::number() const {
  expect(json_->is_number(), "a number");
  return json_->get<double>();
}

std::int64_t JsonView::count() const {
  const double number = json_->is_number() ? json_->get<double>() : -1;
  expect(number >= 0 && number < 0x1p62 && number == std::floor(number), "a whole number, zero or more");
  return json_->get<std::int64_t>();
}

std::vector<std::int64_t> JsonView::counts() const {
  return list_of(&JsonView::count)(*this);
}

Bytes JsonView::bytes() const {
  expect(json_->is_string() || json_->is_number(), "bytes, or a size such as \"8GiB\"");
  try {
    return parse_bytes(json_->is_string() ? text() : json_->dump());
  } catch (const Error& error) {
    fail("{}: {}", place_, error.what());
  }
}

void check_format(const JsonView& json, std::string_view what) {
  if (const std::optional<JsonView> format = json.find("format"); format && format->count() != kFormat) {
    fail(
        "the {0} has format {1}, and this Cleave reads format {2}\n  upgrade Cleave, or make the {0} again with this "
        "one",
        what, format->count(), kFormat);
  }
}

}  // namespace cleave
