#pragma once

#include <ATen/core/ivalue.h>

#include <string>

namespace cleave::cli {

struct Tolerance {
  double relative;
  double absolute;
};

/// The largest difference between the numbers of two values. Throws, naming the part of `place` where it is, if they
/// differ in structure or beyond the tolerance.
double compare(const c10::IValue& expected, const c10::IValue& actual, Tolerance tolerance, const std::string& place);

}  // namespace cleave::cli
