#include "graph/cuda_memory.h"

#include <algorithm>

namespace cleave::cuda {
namespace {

constexpr Bytes kBytesForEachWithheld = 12;
constexpr Bytes kContextAndWorkspaces = 512 * kMebibyte;

}  // namespace

Bytes default_reserve(Bytes memory) {
  if (memory < kSmallestCard) {
    return std::max<Bytes>(memory - kLargestBudget, 0);
  }
  return (memory / kBytesForEachWithheld) + kContextAndWorkspaces;
}

Bytes memory_for(Bytes capacity) {
  if (capacity <= kLargestBudget) {
    return capacity;
  }
  const Bytes usable = capacity + kContextAndWorkspaces;
  return std::max(usable + ((usable - 1) / (kBytesForEachWithheld - 1)), kSmallestCard);
}

Bytes share_of_segment(Bytes block) {
  if (block == 0) {
    return 0;
  }
  const Bytes segment = segment_for(block);
  const Bytes blocks = segment / block;
  return (segment + blocks - 1) / blocks;
}

Bytes last_segments(Bytes bytes) {
  return (bytes > 0 ? segment_for(1) : 0) + (bytes > kMebibyte ? segment_for(kMebibyte + 1) : 0);
}

}  // namespace cleave::cuda
