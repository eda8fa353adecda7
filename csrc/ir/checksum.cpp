#include "ir/checksum.h"

#include <ATen/EmptyTensor.h>
#include <c10/util/hash.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <span>

namespace cleave {
namespace {

using Memory = std::span<const char>;

/// Fletcher's two sums, in vector registers, where they keep up with the memory. A hash function would not.
class Sums {
 public:
  static constexpr std::size_t kLine = 64;

  void add(Memory memory) {
    const std::size_t lines = memory.size() / kLine;
    add_lines(memory.data(), lines);
    if (const Memory rest = memory.subspan(lines * kLine); !rest.empty()) {
      std::array<char, kLine> padded{};
      std::memcpy(padded.data(), rest.data(), rest.size());
      add_lines(padded.data(), 1);
    }
  }

  [[nodiscard]] std::uint64_t value() const {
    std::uint64_t value = 0;
    for (const Lanes& sums : {plain_, by_position_}) {
      value = c10::twang_mix64(c10::twang_mix64(value ^ sums[0]) ^ sums[1]);
    }
    return value;
  }

 private:
  using Lanes [[gnu::vector_size(16)]] = std::uint64_t;

  void add_lines(const char* data, std::size_t count) {
    Lanes plain = plain_;
    Lanes by_position = by_position_;
    for (; count > 0; --count, data += kLine) {
      for (std::size_t at = 0; at < kLine; at += sizeof(Lanes)) {
        Lanes words;
        std::memcpy(&words, data + at, sizeof(Lanes));
        plain += words ^ (words >> 32U);  // Or two changes of the top bit, a sign, would cancel.
        by_position += plain;
      }
    }
    plain_ = plain;
    by_position_ = by_position;
  }

  Lanes plain_{};
  Lanes by_position_{};
};

Memory memory_of(const at::Tensor& tensor) {
  if (!tensor.is_cpu() || tensor.numel() == 0) {
    return {};
  }
  const std::size_t bytes = at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.element_size());
  const bool is_backed = (tensor.storage_offset() * tensor.element_size()) + bytes <= tensor.storage().nbytes();
  return is_backed ? Memory(static_cast<const char*>(tensor.const_data_ptr()), bytes) : Memory();
}

/// Where an element is in memory, if they are numbered without the gaps between them.
std::int64_t offset_of(const at::Tensor& tensor, std::int64_t element) {
  if (tensor.is_non_overlapping_and_dense()) {
    return element;
  }
  std::int64_t offset = 0;
  for (std::int64_t dim = tensor.dim(); dim-- > 0; element /= tensor.size(dim)) {
    offset += element % tensor.size(dim) * tensor.stride(dim);
  }
  return offset;
}

}  // namespace

std::uint64_t checksum_of(const at::Tensor& tensor) {
  Sums sums;
  sums.add(memory_of(tensor));
  return sums.value();
}

std::uint64_t spot_check_of(const at::Tensor& tensor) {
  constexpr std::int64_t kPieces = 32;
  const Memory memory = memory_of(tensor);
  if (memory.size() <= kPieces * Sums::kLine) {
    return checksum_of(tensor);
  }
  Sums sums;
  for (std::int64_t piece = 0; piece < kPieces; ++piece) {
    const std::size_t start = offset_of(tensor, (tensor.numel() - 1) * piece / (kPieces - 1)) * tensor.element_size();
    sums.add(memory.subspan(std::min(start, memory.size() - Sums::kLine), Sums::kLine));
  }
  return sums.value();
}

}  // namespace cleave
