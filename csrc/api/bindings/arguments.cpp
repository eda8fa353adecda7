#include "api/bindings/arguments.h"

#include <set>

#include "frontend/config.h"
#include "ir/values.h"
#include "plan/modules.h"
#include "support/fail.h"

namespace cleave {

using c10::IValue;

torch::jit::Module to_module(const IValue& value) {
  if (!value.isModule()) {
    fail(
        "expected a ScriptModule, and got {}\n  load it with torch_cleave.load, or pass it to the function of that "
        "name in torch_cleave",
        describe(value));
  }
  return value.toModule();
}

Inputs to_inputs(const IValue& example) {
  return example.isTuple() ? example.toTupleRef().elements().vec() : Inputs{example};
}

Config with_methods(Config config, const IValue& methods) {
  for (const IValue& entry : to_inputs(methods)) {
    const Inputs pair = to_inputs(entry);
    config.methods.push_back({pair.at(0).toStringRef(), to_inputs(pair.at(1))});
  }
  return config;
}

Config python_config(const IValue& methods, const std::string& config_json, const IValue& masks) {
  Config config = with_methods(parse_config(config_json), methods);
  const Inputs refused = to_inputs(masks);
  for (std::size_t i = 0; i < std::min(refused.size(), config.devices.size()); ++i) {
    if (refused[i].isNone()) {
      continue;
    }
    const auto names = std::make_shared<std::set<std::string>>();
    for (const IValue& name : to_inputs(refused[i])) {
      names->insert(name.toStringRef());
    }
    // The predicate has seen only the original's nodes, so it has allowed none that a cut adds.
    config.devices[i].supports = [names](const NodeInfo& node) {
      return !is_added_by_a_cut(node.name) && !names->contains(std::string(uncut_name(node.name)));
    };
  }
  return config;
}

}  // namespace cleave
