#include "transform/placed/graph_editor.h"

#include "transform/split/relocate.h"

namespace cleave::exported {
namespace {

constexpr int kPositional = 1;
constexpr int kKeyword = 2;

Json tensor_argument(const std::string& name) {
  return {{"as_tensor", {{"name", name}}}};
}

}  // namespace

Json json_of(c10::Device device) {
  return {{"type", is_simulated(device) ? "privateuseone" : c10::DeviceTypeName(device.type(), /*lower_case=*/true)},
          {"index", device.has_index() ? Json(device.index()) : Json()}};
}

GraphEditor::GraphEditor(const JsonView& source, std::size_t& copies) : source_(source), count_(copies) {
  const JsonView metas = source["tensor_values"];
  for (const auto& item : metas.raw().items()) {
    metas_[item.key()] = item.value();
  }
}

void GraphEditor::set_device(const std::string& tensor, c10::Device device) {
  devices_.insert_or_assign(tensor, device);
  metas_.at(tensor)["device"] = json_of(device);
}

std::string GraphEditor::add_like(Json node, const std::string& original, c10::Device device) {
  std::string name;
  do {
    name = fmt::format("transfer_{}", count_++);
  } while (metas_.contains(name));
  node["name"] = name;
  node["outputs"] = Json::array({tensor_argument(name)});
  nodes_.push_back(std::move(node));
  metas_[name] = metas_.at(original);
  set_device(name, device);
  return name;
}

std::string GraphEditor::tensor_on(const std::string& tensor, c10::Device device, const Json& user, bool may_go_stale) {
  if (device_of(tensor) == device) {
    return tensor;
  }
  if (may_go_stale) {
    may_go_stale_.push_back(tensor);
  }
  std::string& copy = copies_[tensor][device];
  if (copy.empty()) {
    const Json inputs{{{"name", "self"}, {"arg", tensor_argument(tensor)}, {"kind", kPositional}},
                      {{"name", "device"}, {"arg", {{"as_device", json_of(device)}}}, {"kind", kKeyword}}};
    copy = add_like({{"target", "torch.ops.aten._to_copy.default"},
                     {"inputs", inputs},
                     {"metadata", user.value("metadata", Json::object())}},
                    tensor, device);
  }
  return copy;
}

void GraphEditor::forget_stale_copies() {
  for (const std::string& tensor : std::exchange(may_go_stale_, {})) {
    copies_.erase(tensor);
  }
}

Json GraphEditor::finish(Json outputs) && {
  Json graph = Json::object();
  for (const auto& item : source_.raw().items()) {
    if (item.key() != "nodes" && item.key() != "tensor_values") {
      graph[item.key()] = item.value();
    }
  }
  graph["outputs"] = std::move(outputs);
  graph["nodes"] = std::move(nodes_);
  graph["tensor_values"] = object_of({std::make_move_iterator(metas_.begin()), std::make_move_iterator(metas_.end())});
  return graph;
}

void rename_tensors(Json& argument, const std::function<std::string(const std::string&)>& rename) {
  const std::string tag = argument.begin().key();
  Json& value = argument.front();
  if (tag == "as_tensor") {
    value["name"] = rename(value["name"]);
  } else if (tag == "as_optional_tensor") {
    rename_tensors(value, rename);
  } else if (tag == "as_tensors") {
    for (Json& tensor : value) {
      tensor["name"] = rename(tensor["name"]);
    }
  } else if (tag == "as_optional_tensors") {
    for (Json& item : value) {
      rename_tensors(item, rename);
    }
  }
}

}  // namespace cleave::exported
