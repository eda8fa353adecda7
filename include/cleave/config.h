#pragma once

#include <ATen/core/ivalue.h>
#include <cleave/device.h>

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

/// What to plan for. docs/reference.md describes every key.
struct Config {
  std::vector<Device> devices{};
  std::string strategy = "auto";
  std::string objective = "latency";
  /// Methods to split over one placement of the weights. Empty: `forward` alone.
  std::vector<Method> methods{};
  /// Lets random operators run on any device, where they draw from that device's generator.
  bool move_random_ops = false;
  /// For the registered pass: a module that cannot be split throws, where it would otherwise warn and run whole.
  bool strict = false;
  /// For the registered pass: each plan is printed on standard error.
  bool verbose = false;
};

}  // namespace cleave
