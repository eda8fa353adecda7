// torch.ops.cleave. Configs, plans and profiles cross as JSON. Names with a leading underscore serve torch_cleave
// alone.

#include <cleave/cleave.h>
#include <torch/library.h>

#include <map>
#include <mutex>

#include "api/bindings/arguments.h"
#include "api/planning.h"
#include "api/storage.h"
#include "frontend/config.h"
#include "frontend/machine.h"
#include "ir/values.h"
#include "planner/resolve.h"
#include "support/fail.h"
#include "support/guard.h"
#include "support/interrupt.h"
#include "support/json.h"
#include "support/progress.h"
#include "support/text.h"
#include "transform/stream/file_weights.h"
#include "views/views.h"

namespace cleave {
namespace {

using c10::IValue;
using Names = std::vector<std::string>;

/// The operators as JSON, for Python's predicates to judge.
std::string describe_nodes(const IValue& module, const IValue& methods) {
  const Examples examples = requested_examples(to_module(module), {}, with_methods({}, methods));
  const Analysis analysis = analyze_methods(to_module(module), examples.methods);
  const Model model = build_model(analysis, examples);
  const auto tensors = [](const std::vector<TensorInfo>& list) {
    return c10::fmap(list, [](const TensorInfo& each) { return Json::array({each.dtype, each.sizes, each.bytes}); });
  };
  Json nodes = Json::array();
  for_each_node_info(model, [&](TaskId /*task*/, const NodeInfo& node) {
    nodes.push_back(
        Json::array({node.name, node.op, node.overload, node.module, tensors(node.inputs), tensors(node.outputs)}));
  });
  return format_json(nodes);
}

/// The pass guards of Python's open `with` blocks, by the handle that `_enable` returned.
struct Guards {
  std::mutex mutex;
  std::map<std::int64_t, PassGuard> open;
  std::int64_t count = 0;
};

Guards& guards() {
  static auto* const all = new Guards();
  return *all;
}

void define_public(torch::Library& library) {
  library.def("plan(Any module, Any example, str config) -> str",
              [](const IValue& module, const IValue& example, const std::string& config) {
                return plan(to_module(module), to_inputs(example), parse_config(config)).to_json();
              });
  library.def("profile(Any module, Any example, str config) -> str",
              [](const IValue& module, const IValue& example, const std::string& config) {
                return profile(to_module(module), to_inputs(example), parse_config(config)).to_json();
              });
  library.def("apply(Any module, str plan) -> Any", [](const IValue& module, const std::string& plan) {
    return IValue(cleave::apply(to_module(module), Plan::from_json(plan))._ivalue());
  });
  library.def("split(Any module, Any example, str config) -> Any",
              [](const IValue& module, const IValue& example, const std::string& config) {
                return IValue(split(to_module(module), to_inputs(example), parse_config(config))._ivalue());
              });
  library.def(
      "prune(Any module, str[] outputs, str[]? inputs=None, str[]? reserved=None, str method='forward') -> Any",
      [](const IValue& module, const Names& outputs, const std::optional<Names>& inputs,
         const std::optional<Names>& reserved, const std::string& method) {
        return IValue(
            prune(to_module(module), outputs, inputs.value_or(Names()), reserved.value_or(Names()), method)._ivalue());
      });
  library.def("fuse(Any module, Any example, str method='forward', bool lone_ops=False, bool exact=False) -> Any",
              [](const IValue& module, const IValue& example, const std::string& method, bool lone_ops, bool exact) {
                return IValue(fuse(to_module(module), to_inputs(example), {method, lone_ops, exact})._ivalue());
              });
}

void define_private(torch::Library& library) {
  library.def("_groups_of(Any module) -> (str[], str[][], int[])", [](const IValue& module) {
    const std::vector<FusedGroup> groups = groups_of(to_module(module));
    return std::tuple(c10::fmap(groups, [](const FusedGroup& group) { return group.name; }),
                      c10::fmap(groups, [](const FusedGroup& group) { return group.nodes; }),
                      c10::fmap(groups, [](const FusedGroup& group) { return group.bytes_saved; }));
  });
  library.def("_plan_methods(Any module, Any methods, str config, Any masks) -> str",
              [](const IValue& module, const IValue& methods, const std::string& config, const IValue& masks) {
                return plan(to_module(module), {}, python_config(methods, config, masks)).to_json();
              });
  library.def("_split_methods(Any module, Any methods, str config, Any masks) -> Any",
              [](const IValue& module, const IValue& methods, const std::string& config, const IValue& masks) {
                return IValue(split(to_module(module), {}, python_config(methods, config, masks))._ivalue());
              });
  library.def("_profile_methods(Any module, Any methods, str config) -> str",
              [](const IValue& module, const IValue& methods, const std::string& config) {
                return profile(to_module(module), {}, with_methods(parse_config(config), methods)).to_json();
              });
  library.def("_check_profile(str profile) -> str",
              [](const std::string& profile) { return Profile::from_json(profile).to_json(); });
  library.def("_describe_nodes(Any module, Any methods) -> str", [](const IValue& module, const IValue& methods) {
    return guarded("describe the module", [&] { return describe_nodes(module, methods); });
  });
  library.def("_load(str path, str? map_location) -> Any",
              [](const std::string& path, const std::optional<std::string>& device) {
                return IValue(load(path, device ? std::optional(to_torch_device(*device)) : std::nullopt)._ivalue());
              });
  library.def("_load_mapped(str path, bool with_constants) -> Any", [](const std::string& path, bool with_constants) {
    return IValue(load_mapped(path, with_constants ? Mapping::kAll : Mapping::kAttributes)._ivalue());
  });
  library.def("_check_files(Any module) -> ()", [](const IValue& module) { check_files(to_module(module)); });
  library.def("_save(Any module, str path, str? plan) -> ()",
              [](const IValue& module, const std::string& path, const std::optional<std::string>& plan) {
                if (plan) {
                  save(to_module(module), path, Plan::from_json(*plan));
                } else {
                  save(to_module(module), path);
                }
              });
  library.def("_plan_of(Any module) -> str?", [](const IValue& module) {
    const std::optional<Plan> plan = plan_of(to_module(module));
    return plan ? std::optional(plan->to_json()) : std::nullopt;
  });
  library.def("_revise(Any module, str plan, Any example) -> str",
              [](const IValue& module, const std::string& plan, const IValue& example) {
                return revise(to_module(module), Plan::from_json(plan), to_inputs(example)).to_json();
              });
  library.def("_to_accelerate(Any module, str plan) -> str", [](const IValue& module, const std::string& plan) {
    return to_accelerate(to_module(module), Plan::from_json(plan));
  });
  library.def("_allow_progress_bars() -> ()", [] { allow_progress_bars(); });
  library.def("_enable(str config) -> int", [](const std::string& config) {
    PassGuard guard = register_pass(parse_config(config));
    const std::scoped_lock lock(guards().mutex);
    return guards().open.emplace(++guards().count, std::move(guard)).first->first;
  });
  library.def("_disable(int guard) -> ()", [](std::int64_t guard) {
    const std::scoped_lock lock(guards().mutex);
    guards().open.erase(guard);
  });
  library.def("_invalidate() -> ()", [] { invalidate(); });
  library.def("_interrupt(int thread, bool on) -> ()",
              [](std::int64_t thread, bool on) { set_interrupted(thread, on); });
  library.def("_load_sim() -> ()", [] { load_simulated_devices(); });
  library.def("_parse_bytes(str size) -> int", [](const std::string& size) { return parse_bytes(size); });
}

void define_views(torch::Library& library) {
  library.def("_check_plan(str plan) -> str", [](const std::string& plan) { return Plan::from_json(plan).to_json(); });
  library.def("_show_plan(str plan) -> str",
              [](const std::string& plan) { return format_plan(Plan::from_json(plan), /*in_colour=*/false); });
  library.def("_to_html(str plan) -> str", [](const std::string& plan) { return Plan::from_json(plan).to_html(); });
  library.def("_to_dot(str plan) -> str", [](const std::string& plan) { return Plan::from_json(plan).to_dot(); });
  library.def("_to_trace(str plan) -> str", [](const std::string& plan) { return Plan::from_json(plan).to_trace(); });
  library.def("_explain(str plan, str[] names) -> str",
              [](const std::string& plan, const Names& names) { return explain(Plan::from_json(plan), names).text; });
  library.def("_diff(str before, str after) -> str", [](const std::string& before, const std::string& after) {
    return diff(Plan::from_json(before), Plan::from_json(after)).text;
  });
}

}  // namespace

TORCH_LIBRARY(cleave, library) {
  define_public(library);
  define_private(library);
  define_views(library);
}

}  // namespace cleave
