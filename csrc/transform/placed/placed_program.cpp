#include "transform/placed/placed_program.h"

#include <algorithm>

#include "export/translator.h"
#include "frontend/machine.h"
#include "support/fail.h"
#include "support/interrupt.h"
#include "transform/pipeline/rank_shard.h"
#include "transform/placed/assignments.h"
#include "transform/placed/graph_editor.h"

namespace cleave::exported {
namespace {

using DeviceList = std::vector<c10::Device>;

[[noreturn]] void cannot_express(std::string_view what, std::string_view other_remedy = "") {
  fail("a .pt2 file cannot express {}\n  write a TorchScript split, such as split.pt{}", what, other_remedy);
}

/// The names of the tensors in some arguments, or in some of a node's named inputs.
std::vector<std::string> all_tensors(const std::vector<JsonView>& arguments) {
  std::vector<std::string> names;
  for (const JsonView& each : arguments) {
    std::ranges::copy(tensors_in(each.find("arg").value_or(each)), std::back_inserter(names));
  }
  return names;
}

/// Places the nodes of one graph, and through further placers those of its subgraphs.
class GraphPlacer {
 public:
  struct Shared {
    const Assignments& assignments;
    const Effects& effects;
    c10::Device caller;
    std::size_t copies = 0;
    std::size_t writes = 0;
  };

  /// `inputs` has the device of each input that is a tensor. With `only`, all nodes run on that device.
  GraphPlacer(const JsonView& source, const DeviceList& inputs, std::optional<c10::Device> only, Shared& shared)
      : source_(source), only_(only), shared_(shared), editor_(source, shared.copies) {
    const std::vector<std::string> names = all_tensors(source["inputs"].items());
    for (std::size_t i = 0; i < names.size(); ++i) {
      editor_.set_device(names[i], only ? *only : inputs.at(i));
    }
    for (const JsonView& node : source["nodes"].items()) {
      check_interrupt();
      const std::size_t writes = shared_.writes;
      const std::optional<std::string> kind = region_kind(node);
      if (!kind) {
        place_operator(node);
      } else if (is_wrapper(*kind)) {
        place_wrapper(node, *kind);
      } else {
        place_control_flow(node, *kind);
      }
      if (shared_.writes != writes) {
        editor_.forget_stale_copies();
      }
    }
  }

  [[nodiscard]] DeviceList output_devices() const {
    return c10::fmap(all_tensors(source_["outputs"].items()),
                     [&](const auto& name) { return editor_.device_of(name); });
  }

  /// The graph, with its outputs where they were made.
  Json finish() && { return std::move(editor_).finish(source_["outputs"].raw()); }

  /// The graph, with what the caller gets on the caller's device. Renames those outputs in `specs` too.
  Json finish_for_caller(Json& specs) && {
    Json outputs = source_["outputs"].raw();
    for (std::size_t i = 0; i < outputs.size(); ++i) {
      if (specs[i].contains("user_output") || specs[i].contains("user_input_mutation")) {
        rename_tensors(outputs[i], [&](const std::string& name) { return result_on_caller(name); });
        specs[i].front()["arg"] = specs[i].contains("user_output") ? outputs[i] : outputs[i]["as_tensor"];
      }
    }
    return std::move(editor_).finish(std::move(outputs));
  }

 private:
  /// A node runs beside an operand that must not be copied, else where it is planned, else beside its first operand.
  [[nodiscard]] c10::Device device_for(const JsonView& node, const Assignment& assignment) const {
    if (only_) {
      return *only_;
    }
    std::optional<c10::Device> original;
    for (const JsonView& input : node["inputs"].items()) {
      const auto access = assignment.access.find(input["name"].text());
      for (const std::string& name : tensors_in(input["arg"])) {
        if (access != assignment.access.end() && access->second == Access::kOriginal) {
          if (original && *original != editor_.device_of(name)) {
            cannot_express(fmt::format("{} writing to tensors on two devices", node["target"].text()));
          }
          original = editor_.device_of(name);
        }
      }
    }
    const std::vector<std::string> operands = all_tensors(node["inputs"].items());
    return original.value_or(
        assignment.device.value_or(operands.empty() ? shared_.caller : editor_.device_of(operands[0])));
  }

  void place_operator(const JsonView& source) {
    const std::string target = source["target"].text();
    if (target == "torch.ops.aten._assert_tensor_metadata.default") {  // It asserts the source's device.
      return;
    }
    const Assignment& assignment = shared_.assignments.of(source);
    const c10::Device device = device_for(source, assignment);
    Json node = source.raw();
    for (Json& input : node["inputs"]) {
      const std::string name = input["name"];
      const auto access = assignment.access.find(name);
      const bool on_host = access != assignment.access.end() && access->second == Access::kHost;
      const bool may_go_stale = !assignment.device || assignment.written_later.contains(name);
      rename_tensors(input["arg"], [&](const std::string& tensor) {
        std::string placed = editor_.tensor_on(tensor, on_host ? c10::kCPU : device, node, may_go_stale);
        if (assignment.consumes && &input == &node["inputs"][0]) {
          editor_.forget_copies_of(tensor);
        }
        return placed;
      });
    }
    if (target.starts_with("torch.ops.")) {
      name_device(node, find_schema(target), device, /*is_factory=*/all_tensors(source["inputs"].items()).empty());
    }
    // A copy of an expanded tensor has other strides, which may not allow the `view`.
    if (target == "torch.ops.aten.view.default" && shared_.effects.may_overlap && assignment.access.empty()) {
      node["target"] = "torch.ops.aten.reshape.default";
      node["inputs"][1]["name"] = "shape";
    }
    shared_.writes += assignment.writes ? 1 : 0;
    const std::vector<std::string> results = all_tensors(source["outputs"].items());
    for (const std::string& name : results) {
      editor_.set_device(name, device);
    }
    if (results.size() == 1 && is_view(source)) {
      views_.emplace(results[0], source);
    }
    editor_.add_node(std::move(node));
  }

  static void name_device(Json& node, const c10::FunctionSchema& schema, c10::Device device, bool is_factory) {
    const Json argument{{"as_device", json_of(device)}};
    bool is_named = false;
    for (Json& input : node["inputs"]) {
      if (input["arg"].contains("as_device") || (is_factory && input["name"] == "device")) {
        input["arg"] = argument;
        is_named = true;
      }
    }
    if (!is_named && is_factory && schema.argumentIndexWithName("device")) {
      constexpr int kKeyword = 2;
      node["inputs"].push_back({{"name", "device"}, {"arg", argument}, {"kind", kKeyword}});
    }
  }

  /// Whether a node makes one view of its only tensor, which can be made again from a copy of that.
  static bool is_view(const JsonView& node) {
    const std::string target = node["target"].text();
    if (!target.starts_with("torch.ops.aten.") || target.starts_with("torch.ops.aten.to.") ||
        all_tensors(node["inputs"].items()).size() != 1 || !node["outputs"].items()[0].find("as_tensor")) {
      return false;
    }
    const c10::FunctionSchema& schema = find_schema(target);
    return !schema.is_mutable() && schema.returns()[0].alias_info() != nullptr;
  }

  /// A `with` block runs once, so its nodes are placed one by one, as if it were not there.
  void place_wrapper(const JsonView& source, const std::string& kind) {
    const std::vector<JsonView> inputs = source["inputs"].items();
    const DeviceList operands =
        c10::fmap(all_tensors(inputs), [&](const std::string& name) { return editor_.device_of(name); });
    if (kind == "wrap_with_autocast" && inputs[2]["arg"]["as_bool"].flag()) {
      const c10::DeviceType type = c10::Device(inputs[0]["arg"]["as_string"].text()).type();
      visit_nodes(subgraphs_of(source)[0], [&](const JsonView& inner) {
        const std::optional<c10::Device> device = only_ ? only_ : shared_.assignments.of(inner).device;
        if (device && device->type() != type) {
          cannot_express(fmt::format("autocast for {} on {}", c10::DeviceTypeName(type, true), device->str()),
                         ", or write the casts out first, with program.run_decompositions({})");
        }
      });
    }
    GraphPlacer body(subgraphs_of(source)[0], operands, only_, shared_);
    const DeviceList devices = body.output_devices();
    const std::vector<std::string> results = all_tensors(source["outputs"].items());
    for (std::size_t i = 0; i < results.size(); ++i) {
      editor_.set_device(results[i], devices.at(i));
    }
    Json node = source.raw();
    const auto has_graph = [](const Json& input) { return input["arg"].contains("as_graph"); };
    (*std::ranges::find_if(node["inputs"], has_graph))["arg"]["as_graph"]["graph"] = std::move(body).finish();
    editor_.add_node(std::move(node));
  }

  /// PyTorch runs a branch or a loop only with all its operands on one device.
  void place_control_flow(const JsonView& source, const std::string& kind) {
    std::optional<c10::Device> planned = only_;
    bool writes = false;
    for (const JsonView& graph : subgraphs_of(source)) {
      visit_nodes(graph, [&](const JsonView& inner) {
        const Assignment& assignment = shared_.assignments.of(inner);
        if (planned && assignment.device && planned != assignment.device) {
          cannot_express(
              fmt::format("a {} that runs on both {} and {}", kind, planned->str(), assignment.device->str()),
              ", or keep its module together");
        }
        planned = planned ? planned : assignment.device;
        writes = writes || assignment.writes;
      });
    }
    const c10::Device device = planned.value_or(device_for(source, {}));
    Json node = source.raw();
    for (std::size_t i = 0; i < node["inputs"].size(); ++i) {
      Json& argument = node["inputs"][i]["arg"];
      if (argument.contains("as_graph")) {
        const JsonView graph = source["inputs"].items()[i]["arg"]["as_graph"]["graph"];
        argument["as_graph"]["graph"] = GraphPlacer(graph, {}, device, shared_).finish();
      }
      rename_tensors(argument, [&](const std::string& tensor) {
        if (writes && editor_.device_of(tensor) != device) {
          cannot_express(fmt::format("a {} that writes in place, and has an operand on another device", kind));
        }
        return editor_.tensor_on(tensor, device, node, /*may_go_stale=*/true);
      });
    }
    for (const std::string& name : all_tensors(source["outputs"].items())) {
      editor_.set_device(name, device);
    }
    editor_.add_node(std::move(node));
  }

  /// Results that share memory must still share it, so a view is made anew from the caller's copy of its base.
  std::string result_on_caller(const std::string& name) {
    const auto view = views_.find(name);
    if (!shared_.effects.results_share || view == views_.end() || editor_.device_of(name) == shared_.caller) {
      editor_.forget_stale_copies();
      return editor_.tensor_on(name, shared_.caller, Json::object(), /*may_go_stale=*/false);
    }
    if (!remade_.contains(name)) {
      Json node = view->second.raw();
      rename_tensors(node["inputs"][0]["arg"], [&](const std::string& base) { return result_on_caller(base); });
      remade_[name] = editor_.add_like(std::move(node), name, shared_.caller);
    }
    return remade_[name];
  }

  JsonView source_;
  std::optional<c10::Device> only_;
  Shared& shared_;
  GraphEditor editor_;
  std::unordered_map<std::string, JsonView> views_;  ///< The node that made each view.
  std::unordered_map<std::string, std::string> remade_;
};

void check_plan(const Plan& plan) {
  if (ranks_of(plan) > 1) {
    cannot_express("several ranks");
  }
  if (!plan.cache.empty()) {
    cannot_express("a cache that stays on its devices");
  }
  if (!plan.groups.empty()) {
    cannot_express("fused groups", ", or plan without fuse");
  }
  if (!plan.cuts.empty()) {
    cannot_express("shards or chunks", ", or plan with shard set to off");
  }
  if (plan.methods != std::vector<std::string>{"forward"}) {
    cannot_express("methods other than forward");
  }
}

}  // namespace

PlacedProgram place_program(const jit::Module& module, const Plan& plan, const Analysis& analysis) {
  check_plan(plan);
  const Layout layout = layout_of(plan, analysis, /*needs_devices=*/false);
  const c10::Device caller = to_torch_device(plan.caller);
  Json program = parse_program(source_of(module)->program);
  const JsonView graph_module = JsonView(program, "program")["graph_module"];

  std::unordered_map<std::string, c10::IValue> attributes;
  for (const jit::NameValue& attribute : module.named_attributes()) {
    attributes.emplace(attribute.name, attribute.value);
  }
  PlacedProgram placed;
  DeviceList inputs;
  const std::vector<JsonView> arguments = graph_module["graph"]["inputs"].items();
  const std::vector<JsonView> specs = graph_module["signature"]["input_specs"].items();
  for (std::size_t i = 0; i < specs.size(); ++i) {
    if (const std::optional<WeightSpec> spec = read_weight_spec(specs[i])) {
      const at::Tensor tensor = attributes.at(spec->path).toTensor();
      const auto weight = analysis.weight_of.find(tensor.storage().unsafeGetStorageImpl());
      const DeviceId home =
          weight == analysis.weight_of.end() ? kNone<DeviceId> : layout.placement.home[weight->second];
      inputs.push_back(home == kNone<DeviceId> ? tensor.device() : layout.devices[home]);
      placed.weights.push_back({*spec, tensor, inputs.back()});
    } else if (arguments[i].find("as_tensor")) {
      inputs.push_back(caller);
    }
  }

  const Assignments assignments(graph_module["graph"], analysis, layout, caller);
  GraphPlacer::Shared shared{assignments, analysis.methods[0].effects, caller};
  Json output_specs = graph_module["signature"]["output_specs"].raw();
  Json graph = GraphPlacer(graph_module["graph"], inputs, std::nullopt, shared).finish_for_caller(output_specs);
  program["graph_module"]["graph"] = std::move(graph);
  program["graph_module"]["signature"]["output_specs"] = std::move(output_specs);
  placed.json = program.dump();
  return placed;
}

}  // namespace cleave::exported
