#pragma once

#include <cleave/inputs.h>

/// The examples that a plan records. No tensor's data is among what it records.
namespace cleave {

/// The arguments after `self`, as JSON with sorted keys.
std::string outline_example(const Inputs& example);

/// Arguments of that outline, with tensors of zeros. Throws for a value that an outline cannot give back.
Inputs stand_in_example(const std::string& outline);

}  // namespace cleave
