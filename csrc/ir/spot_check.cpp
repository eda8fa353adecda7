#include "ir/spot_check.h"

#include <ATen/EmptyTensor.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <string_view>

namespace cleave {
namespace {

using Memory = std::string_view;

/// From the first element to the last.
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

std::size_t spot_check_of(const at::Tensor& tensor) {
  constexpr std::int64_t kPieces = 32;
  constexpr std::size_t kPieceSize = 64;
  std::array<char, kPieces * kPieceSize> pieces;
  const Memory memory = memory_of(tensor);
  if (memory.size() <= pieces.size()) {
    return std::hash<Memory>()(memory);
  }
  for (std::int64_t piece = 0; piece < kPieces; ++piece) {
    const std::size_t start = offset_of(tensor, (tensor.numel() - 1) * piece / (kPieces - 1)) * tensor.element_size();
    std::memcpy(&pieces[piece * kPieceSize], &memory[std::min(start, memory.size() - kPieceSize)], kPieceSize);
  }
  return std::hash<Memory>()({pieces.data(), pieces.size()});
}

}  // namespace cleave
