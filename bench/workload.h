#pragma once

#include <iosfwd>

#include "cost/problem.h"

namespace cleave::bench {

/// A graph in the format of msr-fiddle/dnn-partitioning, under that benchmark's rules: one stage on each accelerator,
/// which pays for what enters and for what leaves it, and hosts that pay for no transfer.
struct Workload {
  Problem problem;
  std::size_t accelerators = 0;        ///< They come first among the devices.
  IdVector<NodeId, std::int64_t> ids;  ///< As in the file.
};

/// Never holds the whole document, which would take more memory than planning does. For latency, `pool` hosts that may
/// run many stages stand in for the benchmark's hosts; see host_pool.h.
Workload read_workload(std::istream& file, Objective objective, std::size_t pool);

}  // namespace cleave::bench
