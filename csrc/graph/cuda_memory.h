#pragma once

#include "support/ids.h"

/// What a CUDA card, and PyTorch's allocator on it, take beyond the bytes of the tensors.
namespace cleave::cuda {

inline constexpr Bytes kMebibyte = Bytes{1} << 20;

/// The allocator rounds each request up to a multiple of this.
inline constexpr Bytes kGranule = 512;

/// No card that PyTorch supports is this small. So such a `memory` is a budget for tensors, with no reserve by default.
inline constexpr Bytes kLargestBudget = 1024 * kMebibyte;
/// From this size on, a `memory` is taken for a card's. A size in between gives as much as the largest budget.
inline constexpr Bytes kSmallestCard = 2'000'000'000;

/// The part of a card's nominal size that tensors cannot have: a twelfth for the driver and error correction, and
/// 512 MiB for the context and the libraries' workspaces.
Bytes default_reserve(Bytes memory);

/// The least nominal size that leaves `capacity` after its default reserve.
Bytes memory_for(Bytes capacity);

/// The size of the segment that the allocator takes from the card for a block that no free segment has room for.
/// Blocks of up to 1 MiB share segments of 2 MiB, those under 10 MiB share segments of 20 MiB, and a larger one is
/// rounded up to 2 MiB.
constexpr Bytes segment_for(Bytes block) {
  if (block <= kMebibyte) {
    return 2 * kMebibyte;
  }
  return block < 10 * kMebibyte ? 20 * kMebibyte : (block + (2 * kMebibyte) - 1) / (2 * kMebibyte) * (2 * kMebibyte);
}

/// A block's share of a segment that is filled with its like. Two blocks of 8 MiB fit in one, so each takes 10 MiB.
Bytes share_of_segment(Bytes block);

/// The room for the last segment of each size, which may be nearly empty, if one stream has blocks of `bytes` in all.
/// A segment serves only the stream that took it.
Bytes last_segments(Bytes bytes);

/// An estimate of the free space that small blocks keep from being returned, as blocks of `bytes` come and go.
constexpr Bytes fragments(Bytes bytes) {
  return bytes / 2;
}

}  // namespace cleave::cuda
