#pragma once

#include <set>
#include <string>
#include <vector>

#include "graph/options.h"

namespace cleave::cli {

/// Everything that the command line can say. Each command reads its part.
struct Options {
  std::string model;
  std::string split_model;
  std::string other_plan;
  std::vector<std::string> subjects;
  std::vector<std::string> input;
  std::vector<std::string> also_input;
  std::vector<std::string> inputs;
  std::string method = "forward";
  std::vector<std::string> libraries;
  std::vector<std::string> devices;
  std::string config;
  PlanOptions keys;                  ///< Set by the flags that are named after config keys.
  std::set<std::string_view> given;  ///< The config keys whose flags were given.
  std::string device_map;
  std::vector<std::string> max_memory;
  std::string plan;
  std::string profile;
  std::vector<std::string> supported_ops;
  std::vector<std::string> unsupported_ops;
  std::vector<std::string> pin;
  std::vector<std::string> bounds;
  std::string reserve;
  std::vector<std::string> outputs;
  std::vector<std::string> new_inputs;
  std::vector<std::string> reserved;
  bool lone_ops = false;
  bool exact = false;
  bool names = false;
  std::string output;
  std::string report;
  std::string dot;
  std::string trace;
  std::string export_device_map;
  std::string map_location;
  double timeout = 120;
  double rtol = 1e-4;
  double atol = 1e-5;
  bool json = false;
};

// Each returns what goes on standard output, or throws cleave::Error.
std::string inspect(const Options& options);
std::string plan(const Options& options);
std::string profile(const Options& options);
std::string split(const Options& options);
std::string prune(const Options& options);
std::string fuse(const Options& options);
std::string verify(const Options& options);
std::string run(const Options& options);
std::string show(const Options& options);
std::string explain(const Options& options);
std::string diff(const Options& options);

}  // namespace cleave::cli
