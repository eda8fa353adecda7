#pragma once

#include <c10/core/Allocator.h>

/// Memory for the kernels' results. malloc hands large blocks back to the system as they are freed, and faulting their
/// pages in again can take as long as a layer's arithmetic. The arena is one range of addresses, on huge pages, whose
/// pages stay. It gives out the lowest block that fits, so it holds little more than was ever in use at once.
namespace cleave {

inline constexpr std::size_t kArenaBytes = std::size_t{256} << 20;

/// The addresses that a block takes in the arena. Zero if it is too small to be put there.
std::size_t room_in_arena(std::size_t bytes);

/// Null if the block is too small to matter, or if the arena has no room. Thread-safe, as is the next.
c10::DataPtr allocate_in_arena(std::size_t bytes);

/// Hands the pages that are not in use back to the system.
void release_idle_pages();

}  // namespace cleave
