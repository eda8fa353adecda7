#pragma once

#include <cleave/cleave.h>

#include "ir/program.h"

namespace cleave {

/// The examples of a call, bound to their methods' arguments.
struct Examples {
  std::vector<std::string> methods;
  std::vector<Inputs> largest;  ///< For each method, the one with the most bytes. Times are for these.
  /// For each further example, `largest` with that one in its method's place.
  std::vector<std::vector<Inputs>> others{};

  /// All of them, each method's largest first.
  std::vector<Plan::Example> outlines{};
};

/// Throws, with the signature, for an example that does not match its method.
Examples bind_examples(const torch::jit::Module& module, const std::vector<Method>& methods);

/// Those of `config.methods`, and `example` for `forward` unless it is empty beside them.
Examples requested_examples(const torch::jit::Module& module, const Inputs& example, const Config& config);

/// What a profile says of the examples that it was made on.
std::string describe_examples(const std::vector<Inputs>& examples);

/// Tensors of zeros like the examples that a plan records, but `example`, unless it is empty, for `forward`.
Examples recorded_examples(const jit::Module& module, const Plan& plan, const Inputs& example);

/// A program that knows which of its arguments the examples have as sparse, quantized or expanded tensors.
Program with_argument_forms(Program program, const std::vector<Plan::Example>& outlines);

}  // namespace cleave
