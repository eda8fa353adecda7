#pragma once

#include <cleave/cleave.h>

#include "ir/program.h"

namespace cleave {

/// The examples of a call, bound to their methods' arguments.
struct Examples {
  std::vector<std::string> methods;
  std::vector<Inputs> largest;  ///< Each method's example with the most bytes. Times are predicted for these.
  /// For each further example, `largest` with that one in its method's place.
  std::vector<std::vector<Inputs>> others{};

  /// The outline of every example, for the plan to record. Each method's largest comes first.
  std::vector<Plan::Example> outlines{};
};

/// `example`, unless it is empty and the method was imported from an exported program. It is then the program's sample
/// inputs, or else random tensors of the sizes that it was exported with.
Inputs example_or_default(const jit::Module& module, const std::string& method, const Inputs& example);

/// Throws, with the signature, for an example that does not match its method.
Examples bind_examples(const torch::jit::Module& module, const std::vector<Method>& methods);

/// The examples in `config.methods`, plus `example` for `forward` unless it is empty and the config has some.
Examples requested_examples(const torch::jit::Module& module, const Inputs& example, const Config& config);

/// Describes the examples in one line. A profile records it, to say which inputs were measured.
std::string describe_examples(const std::vector<Inputs>& examples);

/// Rebuilds the examples that a plan records, with tensors of zeros. A non-empty `example` replaces `forward`'s.
Examples recorded_examples(const jit::Module& module, const Plan& plan, const Inputs& example);

/// Notes in `program` which arguments are sparse, quantized or expanded tensors in the examples.
Program with_argument_forms(Program program, const std::vector<Plan::Example>& outlines);

}  // namespace cleave
