#pragma once

#include <cleave/cleave.h>

#include "cli/commands.h"

/// Turns command-line flags into arguments for the library.
namespace cleave::cli {

/// A method's signature without `self`, such as "forward(x: Tensor) -> Tensor".
std::string signature_of(const torch::jit::Method& method);

bool has_example(const Options& options);

/// All the examples for `options.method`, and the first of them. A shape given for a list of tensors stands for a list
/// of one.
std::vector<Method> examples_for(const torch::jit::Module& module, const Options& options);
Inputs example_for(const torch::jit::Module& module, const Options& options);

/// The file's config, with the flags over it and the example among its methods.
Config request_for(const torch::jit::Module& module, const Options& options);

/// Throws if an output would take the place of an input or of another output. `-o` may name `replaceable`.
void protect_inputs(const Options& options, const std::string& replaceable = "");

/// The plan in a JSON file, or that of a split module.
Plan read_plan(const std::string& path);

/// The plan in `--plan`, revised, or else one made now.
Plan plan_for(const torch::jit::Module& module, const Options& options);

/// Loads a file that is about to run, with its simulated devices capped as its plan says.
torch::jit::Module load_to_run(const std::string& path, const Options& options);

/// Limits each simulated device to the memory that the plan gives it. With `rank`, only that rank's devices.
void cap_simulated_devices(const Plan& plan, std::optional<std::int64_t> rank = std::nullopt);

/// Calls a method, without gradients unless it takes some itself, and turns its failure into an error that names
/// `label`.
c10::IValue call(const torch::jit::Module& module, const std::string& method, const Inputs& inputs,
                 const std::string& label);

}  // namespace cleave::cli
