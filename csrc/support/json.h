#pragma once

#include <algorithm>
#include <functional>
#include <map>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "support/ids.h"

namespace cleave {

using Json = nlohmann::ordered_json;

/// The format version of configs, plans and profiles.
inline constexpr int kFormat = 1;

/// Takes UTF-8, UTF-16 and UTF-32, with or without a BOM, and comments. Throws for a repeated key.
/// `what` names the document in errors.
Json parse_json(std::string_view text, std::string_view what);

/// Indented, and valid whatever bytes its strings hold. The arrays at the keys `in_rows` get a line for each item.
std::string format_json(const Json& json, const std::vector<std::string>& in_rows = {}, bool in_ascii = true);

/// An object of distinct keys. Adding them one by one would take quadratic time.
Json object_of(std::vector<std::pair<std::string, Json>> entries);

/// A JSON value with its path ("place") in the document. Each accessor throws, naming the path, if the type is wrong.
class JsonView {
 public:
  JsonView(const Json& json, std::string place) : json_(&json), place_(std::move(place)) {}

  [[nodiscard]] JsonView operator[](const std::string& key) const;
  /// Nothing if the key is absent or null.
  [[nodiscard]] std::optional<JsonView> find(const std::string& key) const;
  [[nodiscard]] std::vector<std::string> keys() const;
  /// Throws if the object has a key that is not in `keys`, and suggests the nearest.
  void allow_only(const std::vector<std::string>& keys) const;

  [[nodiscard]] std::vector<JsonView> items() const;
  [[nodiscard]] std::string text() const;
  /// A string, trimmed and in lower case.
  [[nodiscard]] std::string word() const;
  [[nodiscard]] std::vector<std::string> texts() const;
  [[nodiscard]] bool flag() const;
  [[nodiscard]] double number() const;
  /// A whole number that is not negative.
  [[nodiscard]] std::int64_t count() const;
  [[nodiscard]] std::vector<std::int64_t> counts() const;
  /// A number of bytes, or a text such as "8GiB".
  [[nodiscard]] Bytes bytes() const;
  /// An object's keys and values in document order, with each value converted by `read`.
  template <class Read>
  [[nodiscard]] auto pairs(const Read& read) const {
    expect(json_->is_object(), "an object");
    std::vector<std::pair<std::string, std::invoke_result_t<Read, JsonView>>> result;
    for (const auto& item : json_->items()) {
      result.emplace_back(item.key(), std::invoke(read, JsonView(item.value(), place_ + "." + item.key())));
    }
    return result;
  }
  template <class Read>
  [[nodiscard]] auto entries(const Read& read) const {
    const auto all = pairs(read);
    return std::map(all.begin(), all.end());
  }
  [[nodiscard]] const Json& raw() const { return *json_; }
  [[nodiscard]] const std::string& place() const { return place_; }
  [[nodiscard]] bool is_text() const { return json_->is_string(); }

 private:
  void expect(bool holds, std::string_view wanted) const;

  const Json* json_;
  std::string place_;
};

/// Reads an object's keys into fields, and then refuses the keys that nobody asked for.
class Fields {
 public:
  explicit Fields(JsonView json) : json_(std::move(json)) {}

  /// Leaves the field as it is if the key is absent or null.
  template <class Field, class Read>
  void read(const std::string& key, Field& field, const Read& convert) {
    keys_.push_back(key);
    if (const std::optional<JsonView> value = json_.find(key)) {
      field = std::invoke(convert, *value);
    }
  }

  template <class Field, class Read>
  void require(const std::string& key, Field& field, const Read& convert) {
    required_.push_back(key);
    read(key, field, convert);
  }

  /// Throws for unknown keys before missing ones, so that a misspelled key is reported as a misspelling.
  void finish() const {
    json_.allow_only(keys_);
    for (const std::string& key : required_) {
      static_cast<void>(json_[key]);
    }
  }

 private:
  JsonView json_;
  std::vector<std::string> keys_;
  std::vector<std::string> required_;
};

/// Throws unless the document's `format`, if it has one, is the one that this release reads. `what` names the document.
void check_format(const JsonView& json, std::string_view what);

/// Reads an array, with each item read in the same way.
template <class Read>
auto list_of(Read read) {
  return [read](const JsonView& list) {
    std::vector<std::invoke_result_t<Read, JsonView>> result;
    for (const JsonView& item : list.items()) {
      result.push_back(std::invoke(read, item));
    }
    return result;
  };
}

}  // namespace cleave
