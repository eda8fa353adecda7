#pragma once

#include <map>

#include "export/schema.h"

namespace cleave::exported {

/// A device as the JSON has it. A simulated one is `privateuseone`, which PyTorch reads without Cleave too.
Json json_of(c10::Device device);

/// Builds a new version of one graph of the JSON, in which each tensor has a device.
class GraphEditor {
 public:
  /// `copies` counts the copies of the whole program, to name them.
  GraphEditor(const JsonView& source, std::size_t& copies);

  [[nodiscard]] c10::Device device_of(const std::string& tensor) const { return devices_.at(tensor); }
  void set_device(const std::string& tensor, c10::Device device);

  void add_node(Json node) { nodes_.push_back(std::move(node)); }

  /// The name of `tensor` on `device`: its own, or that of a copy, which is added unless there is one.
  /// `user` is the node that needs it. A copy that `may_go_stale` serves until `forget_stale_copies`.
  std::string tensor_on(const std::string& tensor, c10::Device device, const Json& user, bool may_go_stale);

  /// Adds a node that makes one tensor, like `original` but on `device`, and returns its name.
  std::string add_like(Json node, const std::string& original, c10::Device device);

  void forget_stale_copies();
  void forget_copies_of(const std::string& tensor) { copies_.erase(tensor); }

  Json finish(Json outputs) &&;

 private:
  JsonView source_;
  std::size_t& count_;
  Json nodes_ = Json::array();
  std::map<std::string, Json> metas_;
  std::unordered_map<std::string, c10::Device> devices_;
  std::unordered_map<std::string, std::unordered_map<c10::Device, std::string>> copies_;
  std::vector<std::string> may_go_stale_;
};

/// Calls `rename` on the name of each tensor in an argument, and puts its result in that place.
void rename_tensors(Json& argument, const std::function<std::string(const std::string&)>& rename);

}  // namespace cleave::exported
