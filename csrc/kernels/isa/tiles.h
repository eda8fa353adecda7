#pragma once

#include <cstring>
#include <numeric>

#include "kernels/isa/interpreter.h"
#include "kernels/machine.h"
#include "kernels/native/loop.h"

namespace cleave::CPU_CAPABILITY {

#ifdef CPU_CAPABILITY_DEFAULT
inline constexpr bool kHasAvx2 = false;
#else
inline constexpr bool kHasAvx2 = true;
#endif

/// Cuts a patch into tiles that the code can take as one run of whole blocks. A stream that is dense over a tile
/// is used where it is. Any other goes through a buffer in the first-level cache, and stays there if it repeats.
template <class T>
class Tiler {
 public:
  Tiler(const Code& code, const double* constants, const Patch& patch, char* scratch)
      : code_(code),
        loop_(kHasAvx2 ? code.loop.get() : nullptr),
        block_(loop_ == nullptr ? kBlock : native::Loop::kBlock),
        patch_(patch),
        count_(code.streams.size()) {
    for (std::size_t slot = count_; slot < code.slots; ++slot, scratch += kBlock * sizeof(T)) {
      slots_[slot] = {scratch, 0};
    }
    for (std::size_t i = 0; i < code.constants.size(); ++i) {
      std::fill_n(reinterpret_cast<T*>(slots_[code.constants[i].slot].data), block_, static_cast<T>(constants[i]));
    }
    for (std::size_t i = 0; i < count_; ++i) {
      const auto size = static_cast<std::int64_t>(c10::elementSize(code.streams[i].dtype));
      const std::int64_t along = patch.strides[i];
      const std::int64_t across = patch.strides[count_ + i];
      streams_[i] = {size, along, across, along == size && (patch.rows == 1 || across == size * patch.columns),
                     scratch};
      scratch += (kTile + kBlock) * size;
      gathers_ = gathers_ || (along != size && (along != 0 || i < code.outputs));
    }
  }

  static constexpr std::int64_t kBlock = Accumulator<T>::kSize;
  static constexpr std::int64_t kTile = 1024;
  static constexpr std::size_t kScratch =
      (kMostSlots * kBlock * sizeof(T)) + (kMostStreams * (kTile + kBlock) * sizeof(double));

  void run() {
    const std::int64_t columns = patch_.columns;
    const std::int64_t total = columns * patch_.rows;
    // Tiles that hold whole rows all start in the first column, so that a repeated row is gathered once.
    const std::int64_t period = std::lcm(columns, block_);
    const std::int64_t short_rows_tile = period <= kTile ? kTile / period * period : kTile;
    for (std::int64_t done = 0; done < total;) {
      const std::int64_t row = done / columns;
      const std::int64_t column = done - (row * columns);
      const std::int64_t in_row = in_whole_blocks(columns - column);
      const std::int64_t left = total - done < block_ ? total - done : in_whole_blocks(total - done);
      const std::int64_t size =
          columns < kShortRow ? short_rows_tile : std::max(gathers_ ? std::min(in_row, kTile) : in_row, block_);
      run_tile({row, column, std::min(size, left)});
      done += std::min(size, left);
    }
  }

 private:
  static constexpr std::int64_t kShortRow = 256;

  struct Tile {
    std::int64_t row;
    std::int64_t column;
    std::int64_t size;
  };

  struct Stream {
    std::int64_t size;
    std::int64_t along;
    std::int64_t across;
    bool is_dense;
    char* buffer;
    const char* buffered = nullptr;  ///< The address that the buffer's contents were gathered from.
    std::int64_t buffered_column = 0;
    std::int64_t buffered_size = 0;
  };

  [[nodiscard]] std::int64_t in_whole_blocks(std::int64_t count) const { return count - (count % block_); }

  void run_tile(const Tile& tile) {
    const bool in_one_row = tile.column + tile.size <= patch_.columns;
    const bool is_whole = tile.size >= block_;
    for (std::size_t i = 0; i < count_; ++i) {
      Stream& stream = streams_[i];
      char* const start = start_of(i, tile);
      if (is_whole && (stream.is_dense || (in_one_row && stream.along == stream.size))) {
        slots_[i] = {start, stream.size};
        continue;
      }
      const bool is_uniform = i >= code_.outputs && stream.along == 0 && (in_one_row || stream.across == 0);
      slots_[i] = {stream.buffer, is_uniform ? 0 : stream.size};
      if (is_uniform) {
        stream.buffered = nullptr;
        by_size(stream,
                [&]<class Bits>(Bits* buffer) { std::fill_n(buffer, block_, *reinterpret_cast<Bits*>(start)); });
      } else if (i >= code_.outputs && (stream.buffered != start || stream.buffered_column != tile.column ||
                                        stream.buffered_size != tile.size)) {
        by_size(stream, [&](auto* buffer) { gather(stream, start, tile, buffer); });
      }
    }
    if (loop_ != nullptr) {
      loop_->run(slots_.data(), std::max(tile.size, block_));
    } else {
      interpret<T>(code_.instructions, slots_.data(), std::max(tile.size, block_));
    }
    for (std::size_t i = 0; i < code_.outputs; ++i) {
      if (slots_[i].data == streams_[i].buffer) {
        by_size(streams_[i], [&](auto* buffer) { scatter(streams_[i], start_of(i, tile), tile, buffer); });
      }
    }
  }

  [[nodiscard]] char* start_of(std::size_t stream, const Tile& tile) const {
    return patch_.data[stream] + (tile.row * streams_[stream].across) + (tile.column * streams_[stream].along);
  }

  template <class Work>
  static void by_size(const Stream& stream, const Work& work) {
    // clang-format off
    switch (stream.size) {
      case 1: return work(reinterpret_cast<std::uint8_t*>(stream.buffer));
      case 2: return work(reinterpret_cast<std::uint16_t*>(stream.buffer));
      case 4: return work(reinterpret_cast<std::uint32_t*>(stream.buffer));
      default: return work(reinterpret_cast<std::uint64_t*>(stream.buffer));
    }
    // clang-format on
  }

  /// Splits a tile at row ends, and calls `visit` with each piece's address, offset in the tile, and length.
  template <class Visit>
  void for_each_piece(const Stream& stream, char* start, const Tile& tile, const Visit& visit) const {
    for (std::int64_t done = 0, column = tile.column; done < tile.size; column = 0) {
      const std::int64_t length = std::min(patch_.columns - column, tile.size - done);
      visit(start, done, length);
      done += length;
      start += stream.across - (column * stream.along);
    }
  }

  template <class Bits>
  void gather(Stream& stream, char* start, const Tile& tile, Bits* buffer) const {
    constexpr std::int64_t kLine = 64 / sizeof(Bits);
    for_each_piece(stream, start, tile,
                   [&, along = stream.along](const char* from, std::int64_t at, std::int64_t length) {
                     if (along == sizeof(Bits)) {
                       std::memcpy(buffer + at, from, length * sizeof(Bits));
                     } else if (along == 0) {  // The buffer has room for a last line that goes too far.
                       const Bits value = *reinterpret_cast<const Bits*>(from);
                       for (std::int64_t i = 0; i < length; i += kLine) {
                         std::fill_n(buffer + at + i, kLine, value);
                       }
                     } else {
                       for (std::int64_t i = 0; i < length; ++i) {
                         buffer[at + i] = *reinterpret_cast<const Bits*>(from + (i * along));
                       }
                     }
                   });
    // Pad a partial block with a real element: stale bytes could be subnormal numbers, which are slow.
    std::fill(buffer + tile.size, buffer + std::max(tile.size, block_), buffer[0]);
    stream.buffered = start;
    stream.buffered_column = tile.column;
    stream.buffered_size = tile.size;
  }

  template <class Bits>
  void scatter(const Stream& stream, char* start, const Tile& tile, const Bits* buffer) const {
    for_each_piece(stream, start, tile, [&, along = stream.along](char* to, std::int64_t at, std::int64_t length) {
      if (along == sizeof(Bits)) {
        std::memcpy(to, buffer + at, length * sizeof(Bits));
        return;
      }
      for (std::int64_t i = 0; i < length; ++i) {
        *reinterpret_cast<Bits*>(to + (i * along)) = buffer[at + i];
      }
    });
  }

  const Code& code_;
  const native::Loop* loop_;  ///< Null if the code is interpreted.
  std::int64_t block_;
  const Patch& patch_;
  std::size_t count_;
  bool gathers_ = false;  ///< Some stream needs its buffer even within one row, which limits tiles to kTile.
  std::array<Stream, kMostStreams> streams_;
  std::array<SlotAddress, kMostSlots> slots_;
};

}  // namespace cleave::CPU_CAPABILITY
