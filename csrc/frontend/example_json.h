#pragma once

#include <cleave/inputs.h>

/// The examples that a plan records. A plan ships inside its split, so it has none of the user's data: no tensor's
/// elements, no list of numbers, and no text but those of the model's own code.
namespace cleave {

/// The arguments after `self`, as JSON with sorted keys. `public_values` may be recorded as they are.
std::string outline_example(const Inputs& example, const std::vector<c10::IValue>& public_values);

/// Arguments of that outline, with tensors of zeros. Throws for a value that an outline cannot give back.
Inputs stand_in_example(const std::string& outline);

/// What an outline says of one argument's tensors, beyond their sizes.
struct ArgumentForm {
  bool is_host_only = false;  ///< One is sparse or quantized.
  bool is_expanded = false;
};

std::vector<ArgumentForm> forms_in(const std::string& outline);

}  // namespace cleave
