#include "graph/cuda_memory.h"

#include <algorithm>

namespace cleave::cuda {
namespace {

constexpr Bytes kBytesForEachWithheld = 12;
constexpr Bytes kContextAndWorkspaces = 512 * kMebibyte;

}  // namespace

Bytes default_reserve(Bytes memory) {
  return std::clamp<Bytes>(memory - kLargestBudget, 0, (memory / kBytesForEachWithheld) + kContextAndWorkspaces);
}

Bytes memory_for(Bytes capacity) {
  if (capacity <= kLargestBudget) {
    return capacity;
  }
  const Bytes usable = capacity + kContextAndWorkspaces;
  return usable + ((usable - 1) / (kBytesForEachWithheld - 1));
}

Bytes share_of_segment(Bytes block) {
  if (block == 0) {
    return 0;
  }
  const Bytes segment = segment_for(block);
  const Bytes blocks = segment / block;
  return (segment + blocks - 1) / blocks;
}

Bytes fragments(Bytes held, Bytes changing) {
  if (held == 0) {
    return 0;
  }
  return segment_for(1) + (held > kMebibyte ? segment_for(kMebibyte + 1) : 0) + (changing / 2);
}

}  // namespace cleave::cuda
