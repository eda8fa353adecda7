#pragma once

#include <functional>
#include <map>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/ids.h"

namespace cleave {

using Json = nlohmann::ordered_json;

/// `what` names the document in errors.
Json parse_json(std::string_view text, std::string_view what);

/// Indented, and valid whatever bytes its strings hold.
std::string format_json(const Json& json);

/// A place in a JSON document. Each way of reading it throws, with the place, if something else is there.
class JsonView {
 public:
  JsonView(const Json& json, std::string place) : json_(&json), place_(std::move(place)) {}

  [[nodiscard]] JsonView operator[](const std::string& key) const;
  /// Nothing if the key is absent or null.
  [[nodiscard]] std::optional<JsonView> find(const std::string& key) const;
  [[nodiscard]] std::vector<std::string> keys() const;
  /// Throws for any other key, with the nearest of these.
  void allow_only(const std::vector<std::string>& keys) const;

  [[nodiscard]] std::vector<JsonView> items() const;
  [[nodiscard]] std::string text() const;
  [[nodiscard]] std::vector<std::string> texts() const;
  [[nodiscard]] bool flag() const;
  [[nodiscard]] double number() const;
  /// A whole number that is not negative.
  [[nodiscard]] std::int64_t count() const;
  [[nodiscard]] std::vector<std::int64_t> counts() const;
  /// A number of bytes, or a text such as "8GiB".
  [[nodiscard]] Bytes bytes() const;
  /// An object, with each value read in the same way.
  template <class Read>
  [[nodiscard]] auto entries(const Read& read) const {
    expect(json_->is_object(), "an object");
    std::map<std::string, std::invoke_result_t<Read, JsonView>> result;
    for (const auto& item : json_->items()) {
      result.emplace(item.key(), std::invoke(read, JsonView(item.value(), place_ + "." + item.key())));
    }
    return result;
  }
  [[nodiscard]] bool is_text() const { return json_->is_string(); }

 private:
  void expect(bool holds, std::string_view wanted) const;

  const Json* json_;
  std::string place_;
};

}  // namespace cleave
