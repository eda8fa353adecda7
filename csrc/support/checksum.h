#pragma once

#include <cstdint>
#include <span>

namespace cleave {

inline constexpr std::size_t kChecksumBlock = 4096;

/// A hash of up to `kChecksumBlock` bytes, for telling whether a block has changed. It differs between processes.
///
/// Like the NH hash of UMAC, it adds up products of words, each offset by a random key for its place. So it also tells
/// when two elements trade places.
/// `std::hash` would take several times as long, and this may read all of a model's weights in each call.
std::uint64_t checksum_of(std::span<const char> block);

}  // namespace cleave
