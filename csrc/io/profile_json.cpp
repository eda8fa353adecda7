#include "io/profile_json.h"

#include <ATen/core/functional.h>

#include "core/fail.h"
#include "io/files.h"

namespace cleave {
namespace {

constexpr int kFormat = 1;

}  // namespace

Link read_link(const JsonView& json) {
  json.allow_only({"from", "to", "bandwidth", "latency"});
  const auto end = [&](const std::string& key) {
    const std::optional<JsonView> name = json.find(key);
    return name ? name->text() : std::string();
  };
  const std::optional<JsonView> latency = json.find("latency");
  return {end("from"), end("to"), json["bandwidth"].number(), latency ? latency->number() : 0};
}

Profile read_profile(const JsonView& json) {
  if (!json.find("inputs")) {
    fail("this is no profile: it lacks the key 'inputs'\n  make one with cleave profile");
  }
  if (const std::int64_t format = json["format"].count(); format != kFormat) {
    fail("the profile has format {}, and this Cleave reads format {}\n  upgrade Cleave, or profile again", format,
         kFormat);
  }
  const auto read_device = [](const JsonView& device) {
    return Profile::Device{device["device"].text(), device["times"].entries(&JsonView::number)};
  };
  return {json["fingerprint"].text(), json["inputs"].text(), c10::fmap(json["devices"].items(), read_device),
          c10::fmap(json["links"].items(), read_link)};
}

Profile read_profile_file(const std::filesystem::path& path) {
  const std::string text = read_file(path, "profile");
  try {
    return Profile::from_json(text);
  } catch (const Error& error) {
    fail("{}: {}", path.string(), error.what());
  }
}

std::string Profile::to_json() const {
  Json json{{"format", kFormat},
            {"fingerprint", fingerprint},
            {"inputs", inputs},
            {"links", Json::array()},
            {"devices", Json::array()}};
  for (const Link& link : links) {
    json["links"].push_back(
        {{"from", link.from}, {"to", link.to}, {"bandwidth", link.bandwidth}, {"latency", link.latency}});
  }
  for (const Device& device : devices) {
    json["devices"].push_back({{"device", device.device}, {"times", device.times}});
  }
  return format_json(json);
}

Profile Profile::from_json(std::string_view text) {
  const Json document = parse_json(text, "profile");
  return read_profile({document, "profile"});
}

}  // namespace cleave
