#include <rapidjson/encodedstream.h>
#include <rapidjson/memorystream.h>
#include <rapidjson/stringbuffer.h>

#include <unordered_set>

#include "support/fail.h"
#include "support/json.h"
#include "support/text.h"

namespace cleave {
namespace {

constexpr std::size_t kDeepest = 64;

/// RapidJSON tells UTF-8, UTF-16 and UTF-32 apart as JSON's standard says, with or without a byte order mark.
std::string as_utf8(std::string_view bytes, std::string_view what) {
  rapidjson::MemoryStream memory(bytes.data(), bytes.size());
  rapidjson::AutoUTFInputStream<unsigned, rapidjson::MemoryStream> in(memory);
  if (in.GetType() == rapidjson::kUTF8) {
    return std::string(bytes);  // The parser checks its strings, and lets a comment hold any bytes.
  }
  rapidjson::StringBuffer out;
  while (in.Peek() != 0) {
    if (!rapidjson::Transcoder<rapidjson::AutoUTF<unsigned>, rapidjson::UTF8<>>::Transcode(in, out)) {
      fail("the {} is not valid UTF-16 or UTF-32, near byte {}\n  save it again, as UTF-8", what, in.Tell());
    }
  }
  return {out.GetString(), out.GetSize()};
}

/// The library's own builder keeps the last of two equal keys, and takes quadratic time for a large object.
class Builder final : public Json::json_sax_t {
 public:
  explicit Builder(std::string_view what) : what_(what), open_(1) {}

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

  bool parse_error(std::size_t /*position*/, const std::string& /*token*/, const Json::exception& error) override {
    const std::string_view message = error.what();
    fail(
        "the {} is not valid JSON: {}\n  correct it there: JSON is UTF-8 or UTF-16, with straight double quotes, "
        "comments that start with "
        "//, and no comma before a closing bracket",
        what_, one_line(message.substr(message.find("] ") + 2, 200)));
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

  std::string_view what_;
  std::vector<Open> open_;
};

}  // namespace

Json parse_json(std::string_view text, std::string_view what) {
  const std::string plain = as_utf8(text, what);
  Builder builder(what);
  Json::sax_parse(plain, &builder, Json::input_format_t::json, /*strict=*/true, /*ignore_comments=*/true);
  return std::move(builder).result();
}

}  // namespace cleave
