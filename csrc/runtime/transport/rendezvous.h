#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "runtime/executor/scheduler.h"

namespace cleave {

/// What a process says of itself when the ranks meet.
struct Handshake {
  std::string plan;                  ///< Its plan, as JSON.
  std::optional<std::int64_t> rank;  ///< The one that its module is a share for. A whole split serves any.
  std::int64_t ranks = 0;
};

/// RANK, if that is set. Throws if it is no number.
std::optional<std::int64_t> rank_from_environment();

/// Meets the other ranks where MASTER_ADDR and MASTER_PORT say, and connects to them with gloo. Throws on every rank,
/// and names the one at fault, if one does not come in time, or has another plan or another rank's share.
c10::intrusive_ptr<c10d::Backend> meet_ranks(const Handshake& handshake, Duration timeout);

}  // namespace cleave
