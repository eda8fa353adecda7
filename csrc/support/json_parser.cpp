#include <unordered_set>

#include "support/fail.h"
#include "support/json.h"
#include "support/text.h"

namespace cleave {
namespace {

constexpr std::size_t kDeepest = 64;

/// UTF-16 and UTF-32 as ASCII, with JSON's own escapes for all else. JSON starts with a BOM or with ASCII, so the
/// zeros among its first bytes tell the encoding.
std::string narrowed(std::string_view bytes) {
  const auto is_zero = [&](std::size_t at) { return at < bytes.size() && bytes[at] == 0; };
  const bool big_endian = is_zero(0) || bytes.starts_with("\xfe\xff");
  if (!big_endian && !is_zero(1) && !bytes.starts_with("\xff\xfe")) {
    return std::string(bytes);
  }
  const std::size_t width = (is_zero(0) && is_zero(1)) || (is_zero(2) && is_zero(3)) ? 4 : 2;
  std::string text;
  for (std::size_t at = 0; at + width <= bytes.size(); at += width) {
    std::uint32_t code = 0;
    for (std::size_t i = 0; i < width; ++i) {
      code = (code << 8) | static_cast<unsigned char>(bytes[at + (big_endian ? i : width - 1 - i)]);
    }
    if (code < 0x80) {
      text += static_cast<char>(code);
    } else if (code > 0xffff) {
      text += fmt::format("\\u{:04x}\\u{:04x}", 0xd7c0 + (code >> 10), 0xdc00 + (code & 0x3ff));
    } else if (at > 0 || code != 0xfeff) {
      text += fmt::format("\\u{:04x}", code);
    }
  }
  return text;
}

/// For the slips that people make. `end` is just past the byte at which the parser gave up.
std::string_view hint_for(std::string_view text, std::size_t end, std::string_view message) {
  const char last = end > 0 && end <= text.size() ? text[end - 1] : '\0';
  if (message.find("UTF-8") != std::string_view::npos) {
    return "save it as UTF-8 or UTF-16";
  }
  if ((last == '}' || last == ']') && trimmed(text.substr(0, end - 1)).ends_with(',')) {
    return "remove the comma before the bracket";
  }
  if (last == '#') {
    return "start comments with //";
  }
  if (last == '\'' || last == '\xe2') {
    return "put keys and texts in straight double quotes";
  }
  return end > text.size() ? "it is empty or cut off; save or copy it again" : "correct it there";
}

/// The library's own builder keeps the last of two equal keys, and takes quadratic time for a large object.
class Builder final : public Json::json_sax_t {
 public:
  Builder(std::string_view text, std::string_view what) : text_(text), what_(what), open_(1) {}

  Json result() && { return std::move(open_.front().items.front().second); }

  bool null() override { return add(nullptr); }
  bool boolean(bool value) override { return add(value); }
  bool number_integer(number_integer_t value) override { return add(value); }
  bool number_unsigned(number_unsigned_t value) override { return add(value); }
  bool number_float(number_float_t value, const string_t& /*text*/) override { return add(value); }
  bool string(string_t& value) override { return add(value); }
  bool binary(binary_t& /*value*/) override { return false; }
  bool start_object(std::size_t /*size*/) override { return start(); }
  bool start_array(std::size_t /*size*/) override { return start(); }
  bool end_object() override { return add(object_of(end())); }

  bool end_array() override {
    Json list = Json::array();
    for (auto& [key, item] : end()) {
      list.push_back(std::move(item));
    }
    return add(std::move(list));
  }

  bool key(string_t& name) override {
    if (!open_.back().keys.insert(name).second) {
      fail("{} has the key '{}' twice\n  keep one of them", place(), name);
    }
    open_.back().key = name;
    return true;
  }

  bool parse_error(std::size_t position, const std::string& /*token*/, const Json::exception& error) override {
    const std::string_view message = error.what();
    fail("the {} is not valid JSON: {}\n  {}", what_, one_line(message.substr(message.find("] ") + 2, 200)),
         hint_for(text_, position, message));
  }

 private:
  struct Open {
    std::vector<std::pair<std::string, Json>> items;
    std::unordered_set<std::string> keys;
    std::string key;
  };

  bool add(Json value) {
    open_.back().items.emplace_back(open_.back().key, std::move(value));
    return true;
  }

  bool start() {
    if (open_.size() > kDeepest) {
      fail("the {} nests more than {} deep\n  check that it is the right file", what_, kDeepest);
    }
    open_.emplace_back();
    return true;
  }

  std::vector<std::pair<std::string, Json>> end() {
    std::vector<std::pair<std::string, Json>> items = std::move(open_.back().items);
    open_.pop_back();
    return items;
  }

  [[nodiscard]] std::string place() const {
    std::string path(what_);
    for (std::size_t i = 1; i + 1 < open_.size(); ++i) {
      path += open_[i].keys.empty() ? fmt::format("[{}]", open_[i].items.size()) : "." + open_[i].key;
    }
    return path;
  }

  std::string_view text_;
  std::string_view what_;
  std::vector<Open> open_;
};

}  // namespace

Json parse_json(std::string_view text, std::string_view what) {
  const std::string plain = narrowed(text);
  Builder builder(plain, what);
  Json::sax_parse(plain, &builder, Json::input_format_t::json, /*strict=*/true, /*ignore_comments=*/true);
  return std::move(builder).result();
}

}  // namespace cleave
