#pragma once

#include <cleave/error.h>
#include <cleave/support.h>

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace cleave {

/// A device that a plan may use.
struct Device {
  std::string device;                    ///< As PyTorch writes it: "cpu", "cuda:0". Or "auto", for all that are here.
  std::string name{};                    ///< What the plan calls it. Empty: the same as `device`.
  std::optional<std::int64_t> memory{};  ///< Bytes. Absent: what the device reports, or no limit.
  /// Bytes of `memory` that the plan leaves free. Absent: what an accelerator needs for itself; see docs/memory.md.
  std::optional<std::int64_t> reserve{};

  // The device runs an operator only if all of these allow it. Operators are names, overloads or globs.
  std::optional<std::vector<std::string>> supported_ops{};  ///< Absent: all.
  std::vector<std::string> unsupported_ops{};
  std::optional<std::vector<std::string>> dtypes{};  ///< Of every tensor that the operator takes or makes.
  std::optional<std::int64_t> max_dims{};
  std::optional<std::int64_t> max_tensor_bytes{};
  Predicate supports{};

  // What the device costs. Where none of these and no profile says, nominal rates do. See docs/placement.md.
  std::optional<double> flops{};          ///< Floating-point operations a second.
  std::optional<double> bandwidth{};      ///< Bytes a second, to and from its own memory.
  std::map<std::string, double> times{};  ///< Seconds for a node, or for all the operators of a module.
  std::optional<bool> asynchronous{};     ///< Whether other devices can run meanwhile. Absent: only for CUDA.

  // Where a pipeline runs the device's stages. See docs/pipeline.md.
  std::vector<std::int64_t> cores{};  ///< For `cpu`: the cores that are its own. Empty: any.
  std::int64_t rank = 0;              ///< The process that has it. Rank 0 takes the inputs and gets the results.

  // See docs/memory.md.
  std::optional<bool> like_cuda{};  ///< Whether it has CUDA's kernels. Absent: for CUDA, and `sim` in CUDA mode.
  /// Whether to leave room for the segments of CUDA's allocator. Absent: for a CUDA device of 2 GB or more.
  std::optional<bool> segments{};
};

/// What a transfer between two devices costs. It holds both ways, unless another link gives the way back.
struct Link {
  std::string from{};    ///< A device's name. Empty: any device.
  std::string to{};      ///< Likewise.
  double bandwidth = 0;  ///< Bytes a second.
  double latency = 0;    ///< Seconds for each tensor.
  bool operator==(const Link&) const = default;
};

/// A device with all the memory that it reports.
CLEAVE_API Device device(std::string device);
/// A device with a limit such as "8GiB" or "512 MB".
CLEAVE_API Device device(std::string device, std::string_view memory);
/// A device with a limit in bytes.
CLEAVE_API Device device(std::string device, std::int64_t memory);

}  // namespace cleave
