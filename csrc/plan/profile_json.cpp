#include "plan/profile_json.h"

#include "graph/devices.h"
#include "support/fail.h"
#include "support/files.h"
#include "support/text.h"

namespace cleave {

Link read_link(const JsonView& json) {
  json.allow_only({"from", "to", "bandwidth", "latency"});
  const auto end = [&](const std::string& key) {
    const std::optional<JsonView> name = json.find(key);
    return name ? name->text() : std::string();
  };
  const std::optional<JsonView> latency = json.find("latency");
  return {end("from"), end("to"), json["bandwidth"].number(), latency ? latency->number() : 0};
}

Json json_of(const Link& link) {
  return {{"from", link.from}, {"to", link.to}, {"bandwidth", link.bandwidth}, {"latency", link.latency}};
}

std::string without_lists_of_numbers(std::string text) {
  for (std::size_t open = text.find('['); open != std::string::npos; open = text.find('[', open + 1)) {
    const std::size_t close = text.find_first_of("[]", open + 1);
    const bool is_list = open > 0 && std::string_view("([ ").find(text[open - 1]) != std::string_view::npos;
    if (is_list && close != std::string::npos && text[close] == ']' && close > open + 1) {
      text.replace(open + 1, close - open - 1, "...");
    }
  }
  return text;
}

Profile read_profile(const JsonView& json) {
  check_format(json, "profile");
  if (!json.find("inputs")) {
    fail("this is no profile: it lacks the key 'inputs'\n  make one with cleave profile");
  }
  json.allow_only({"format", "fingerprint", "inputs", "links", "devices"});
  const auto read_device = [](const JsonView& device) {
    device.allow_only({"device", "times"});
    return Profile::Device{canonical_device(device["device"].text()), device["times"].entries(&JsonView::number)};
  };
  Profile profile{json["fingerprint"].word(), json["inputs"].text(), list_of(read_device)(json["devices"]),
                  list_of(read_link)(json["links"])};
  for (Link& link : profile.links) {
    link = {lower_case(link.from), lower_case(link.to), link.bandwidth, link.latency};
  }
  return profile;
}

Profile read_profile_file(const std::filesystem::path& path) {
  return parse_file(path, "profile", Profile::from_json);
}

std::string Profile::to_json() const {
  Json json{{"format", kFormat},
            {"fingerprint", fingerprint},
            {"inputs", inputs},
            {"links", Json::array()},
            {"devices", Json::array()}};
  for (const Link& link : links) {
    json["links"].push_back(json_of(link));
  }
  for (const Device& device : devices) {
    json["devices"].push_back(
        {{"device", device.device}, {"times", object_of({device.times.begin(), device.times.end()})}});
  }
  return format_json(json);
}

Profile Profile::from_json(std::string_view text) {
  const Json document = parse_json(text, "profile");
  return read_profile({document, "profile"});
}

}  // namespace cleave
