#pragma once

#include <memory>

#include "kernels/isa/tiles.h"

namespace cleave::CPU_CAPABILITY {

/// In a transposed input, elements that are adjacent in memory lie in different rows, so a walk along a row would use
/// one element per cache line. Such a patch is run in panels of a few rows, each transposed into a buffer first.
inline constexpr std::int64_t kPanelRows = 16;
inline constexpr std::int64_t kPanelColumns = 256;
inline constexpr std::size_t kMostTurned = 4;

struct alignas(64) Scratch {
  std::array<char, std::max(Tiler<float>::kScratch, Tiler<double>::kScratch)> tiles;
  std::array<std::array<char, kPanelRows * kPanelColumns * sizeof(double)>, kMostTurned> panels;
};

template <class T>
void turn(const char* from, std::int64_t along, char* panel, std::int64_t columns, std::int64_t rows) {
  const std::int64_t stride = along / static_cast<std::int64_t>(sizeof(T));
  for (std::int64_t column = 0; column < columns; column += kPanelRows) {
    const T* const source = reinterpret_cast<const T*>(from) + (column * stride);
    T* const target = reinterpret_cast<T*>(panel) + column;
    const std::int64_t width = std::min(kPanelRows, columns - column);
    if (width == kPanelRows && rows == kPanelRows) {
      at::vec::transpose_mxn<T, kPanelRows, kPanelRows>(source, stride, target, columns);
    } else {
      at::vec::transpose_mxn<T>(source, stride, target, columns, static_cast<int>(width), static_cast<int>(rows));
    }
  }
}

inline void run_tiles(const Code& code, const double* constants, const Patch& patch, Scratch& scratch) {
  if (code.wide) {
    Tiler<double>(code, constants, patch, scratch.tiles.data()).run();
  } else {
    Tiler<float>(code, constants, patch, scratch.tiles.data()).run();
  }
}

inline void run_panels(const Code& code, const double* constants, const Patch& patch,
                       std::span<const std::size_t> turned, Scratch& scratch) {
  const std::size_t count = code.streams.size();
  std::array<char*, kMostStreams> data{};
  std::array<std::int64_t, 2 * kMostStreams> strides{};
  std::copy_n(patch.strides, 2 * count, strides.begin());
  for (std::int64_t row = 0; row < patch.rows; row += kPanelRows) {
    for (std::int64_t column = 0; column < patch.columns; column += kPanelColumns) {
      const Patch panel{data.data(), strides.data(), std::min(kPanelColumns, patch.columns - column),
                        std::min(kPanelRows, patch.rows - row)};
      for (std::size_t i = 0; i < count; ++i) {
        data[i] = patch.data[i] + (row * patch.strides[count + i]) + (column * patch.strides[i]);
      }
      for (std::size_t buffer = 0; const std::size_t i : turned) {
        const std::int64_t size = patch.strides[count + i];
        const auto by_size = size == 2 ? turn<std::int16_t> : size == 4 ? turn<float> : turn<double>;
        by_size(data[i], patch.strides[i], scratch.panels[buffer].data(), panel.columns, panel.rows);
        data[i] = scratch.panels[buffer++].data();
        strides[i] = size;
        strides[count + i] = size * panel.columns;
      }
      run_tiles(code, constants, panel, scratch);
    }
  }
}

inline void run_patch(const Code& code, const double* constants, const Patch& patch) {
  thread_local const std::unique_ptr<Scratch> scratch = std::make_unique_for_overwrite<Scratch>();
  const std::size_t count = code.streams.size();
  std::array<std::size_t, kMostTurned> turned{};
  std::size_t found = 0;
  for (std::size_t i = code.outputs;
       i < count && found < kMostTurned && std::min(patch.rows, patch.columns) >= kPanelRows; ++i) {
    const auto size = static_cast<std::int64_t>(c10::elementSize(code.streams[i].dtype));
    if (size > 1 && patch.strides[count + i] == size && patch.strides[i] > size) {
      turned[found++] = i;
    }
  }
  if (found == 0) {
    run_tiles(code, constants, patch, *scratch);
  } else {
    run_panels(code, constants, patch, {turned.data(), found}, *scratch);
  }
}

}  // namespace cleave::CPU_CAPABILITY
