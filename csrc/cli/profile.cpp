
#include "cli/request.h"
#include "support/files.h"
#include "support/text.h"
#include "views/table.h"

namespace cleave::cli {
namespace {

std::string summary(const Profile& profile) {
  std::vector<std::vector<std::string>> devices{{"device", "nodes", "time", "slowest node"}};
  for (const Profile::Device& device : profile.devices) {
    Seconds total = 0;
    std::pair<Seconds, std::string> slowest;
    for (const auto& [node, time] : device.times) {
      total += time;
      slowest = std::max(slowest, {time, node});
    }
    devices.push_back({device.device, std::to_string(device.times.size()), format_seconds(total), slowest.second});
  }
  std::vector<std::vector<std::string>> links{{"from", "to", "latency", "a second"}};
  for (const Link& link : profile.links) {
    links.push_back(
        {link.from, link.to, format_seconds(link.latency), format_bytes(static_cast<Bytes>(link.bandwidth))});
  }
  return format_table("lrrl", devices) + (profile.links.empty() ? "" : "\n" + format_table("llrr", links));
}

}  // namespace

std::string profile(const Options& options) {
  protect_inputs(options);
  const torch::jit::Module module = load(options.model, c10::kCPU);
  const Profile profile = cleave::profile(module, {}, request_for(module, options));
  if (!options.output.empty()) {
    write_file(options.output, profile.to_json());
  }
  return options.json ? profile.to_json()
                      : summary(profile) + (options.output.empty() ? "" : "wrote " + printable(options.output) + "\n");
}

}  // namespace cleave::cli
