#pragma once

#include <cleave/cleave.h>

/// Reads what Python passes to the operators.
namespace cleave {

torch::jit::Module to_module(const c10::IValue& value);

Inputs to_inputs(const c10::IValue& example);

/// `methods` is a tuple of (name, example) pairs: a dict would need examples of one type.
Config with_methods(Config config, const c10::IValue& methods);

/// `masks` has, for each device, the names of the nodes that its predicate refused.
Config python_config(const c10::IValue& methods, const std::string& config_json, const c10::IValue& masks);

}  // namespace cleave
