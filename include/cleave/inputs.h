#pragma once

#include <ATen/core/ivalue.h>

#include <string>
#include <vector>

namespace cleave {

/// The arguments of one call, in order. Those with defaults may be left off the end.
using Inputs = std::vector<c10::IValue>;

/// A method to split, with the example that sizes it.
struct Method {
  std::string name;
  Inputs example;
};

}  // namespace cleave
