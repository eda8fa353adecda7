#pragma once

#include <string>
#include <vector>

namespace cleave::cli {

/// Everything that the command line can say. Each command reads its part.
struct Options {
  std::string model;
  std::string split_model;
  std::vector<std::string> input;
  std::string inputs;
  std::string method = "forward";
  std::vector<std::string> libraries;
  std::vector<std::string> devices;
  std::string config;
  std::string plan;
  std::string strategy;
  std::string objective;
  std::string profile;
  std::string memory_model;
  std::string time_model;
  bool saturate_host = false;
  bool fuse = false;
  int in_flight = 0;
  bool move_random_ops = false;
  std::vector<std::string> supported_ops;
  std::vector<std::string> unsupported_ops;
  std::vector<std::string> pin;
  std::vector<std::string> keep_together;
  bool require_full_support = false;
  std::string stage_prefix;
  bool allows_single_node_partition = false;
  std::vector<std::string> non_compute_ops;
  std::vector<std::string> allowed_single_node_partition_ops;
  bool remove_bookend_non_compute_ops = false;
  int min_block_size = 0;
  std::vector<std::string> outputs;
  std::vector<std::string> new_inputs;
  std::vector<std::string> reserved;
  bool lone_ops = false;
  bool names = false;
  std::string output;
  std::string map_location;
  double timeout = 120;
  double rtol = 1e-4;
  double atol = 1e-5;
  bool json = false;
};

// Each prints its report on standard output, or throws cleave::Error.
void inspect(const Options& options);
void plan(const Options& options);
void profile(const Options& options);
void split(const Options& options);
void prune(const Options& options);
void fuse(const Options& options);
void verify(const Options& options);
void run(const Options& options);

}  // namespace cleave::cli
