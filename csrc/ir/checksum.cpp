#include "ir/checksum.h"

#include <ATen/EmptyTensor.h>
#include <c10/util/hash.h>

#include <array>
#include <cstring>
#include <span>

namespace cleave {
namespace {

using Memory = std::span<const char>;

/// Fletcher's two sums, in independent lanes, so that they keep up with the memory. A hash function would not.
class Sums {
 public:
  static constexpr std::size_t kLine = 64;

  void add(Memory memory) {
    for (; memory.size() >= kLine; memory = memory.subspan(kLine)) {
      add_line(memory.data());
    }
    if (!memory.empty()) {
      std::array<char, kLine> padded{};
      std::memcpy(padded.data(), memory.data(), memory.size());
      add_line(padded.data());
    }
  }

  [[nodiscard]] std::uint64_t value() const {
    std::uint64_t value = 0;
    for (std::size_t lane = 0; lane < kLanes; ++lane) {
      value = c10::twang_mix64(c10::twang_mix64(value ^ plain_[lane]) ^ by_position_[lane]);
    }
    return value;
  }

 private:
  static constexpr std::size_t kLanes = kLine / sizeof(std::uint64_t);

  void add_line(const char* line) {
    std::array<std::uint64_t, kLanes> words;
    std::memcpy(words.data(), line, kLine);
    for (std::size_t lane = 0; lane < kLanes; ++lane) {
      plain_[lane] += words[lane] ^ (words[lane] >> 32U);  // Or two changes of the top bit, a sign, would cancel.
      by_position_[lane] += plain_[lane];
    }
  }

  std::array<std::uint64_t, kLanes> plain_{};
  std::array<std::uint64_t, kLanes> by_position_{};
};

Memory memory_of(const at::Tensor& tensor) {
  if (!tensor.is_cpu() || tensor.numel() == 0) {
    return {};
  }
  const std::size_t bytes = at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.element_size());
  const bool is_backed = (tensor.storage_offset() * tensor.element_size()) + bytes <= tensor.storage().nbytes();
  return is_backed ? Memory(static_cast<const char*>(tensor.const_data_ptr()), bytes) : Memory();
}

}  // namespace

std::uint64_t checksum_of(const at::Tensor& tensor) {
  Sums sums;
  sums.add(memory_of(tensor));
  return sums.value();
}

std::uint64_t spot_check_of(const at::Tensor& tensor) {
  constexpr std::size_t kPieces = 32;
  const Memory memory = memory_of(tensor);
  if (memory.size() <= kPieces * Sums::kLine) {
    return checksum_of(tensor);
  }
  Sums sums;
  for (std::size_t piece = 0; piece < kPieces; ++piece) {
    sums.add(memory.subspan((memory.size() - Sums::kLine) * piece / (kPieces - 1), Sums::kLine));
  }
  return sums.value();
}

}  // namespace cleave
