#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "runtime/executor/scheduler.h"

namespace cleave {

/// What a process says of itself when the ranks meet.
struct Handshake {
  std::string plan;                  ///< The process's plan, as JSON.
  std::optional<std::int64_t> rank;  ///< The rank that its rank shard is for. Empty for a whole split.
  std::int64_t ranks = 0;
};

/// The environment variable RANK, if it is set. Throws if it is not a number.
std::optional<std::int64_t> rank_from_environment();

/// Meets the other ranks at MASTER_ADDR and MASTER_PORT, and connects to them with gloo. If a rank is late, or has
/// another plan or the wrong rank shard, throws on every rank and names the one at fault.
c10::intrusive_ptr<c10d::Backend> meet_ranks(const Handshake& handshake, Duration timeout);

}  // namespace cleave
