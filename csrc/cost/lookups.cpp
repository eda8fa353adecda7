#include "cost/lookups.h"

#include <algorithm>
#include <array>
#include <functional>
#include <numeric>
#include <span>

namespace cleave {
namespace {

// The first input of each is the table.
constexpr std::array<std::string_view, 6> kLookups{"aten::embedding", "aten::index_select",   "aten::gather",
                                                   "aten::index",     "aten::take_along_dim", "aten::take"};
constexpr std::array<std::string_view, 5> kBags{
    "aten::embedding_bag", "aten::_embedding_bag", "aten::_embedding_bag_forward_only",
    "quantized::embedding_bag_byte_rowwise_offsets", "quantized::embedding_bag_4bit_rowwise_offsets"};
constexpr std::array<std::string_view, 7> kUpdates{"aten::index_put_", "aten::index_copy_",  "aten::index_add_",
                                                   "aten::scatter_",   "aten::scatter_add_", "aten::scatter_reduce_",
                                                   "aten::put_"};

Bytes total_bytes(std::span<const TensorInfo> tensors) {
  Bytes bytes = 0;
  for (const TensorInfo& tensor : tensors) {
    bytes += tensor.bytes;
  }
  return bytes;
}

}  // namespace

Bytes indexed_traffic(std::string_view op, const std::vector<TensorInfo>& inputs,
                      const std::vector<TensorInfo>& outputs) {
  if (inputs.size() < 2 || outputs.empty() || inputs[0].sizes.empty()) {
    return 0;
  }
  const TensorInfo& table = inputs[0];
  const Bytes others = total_bytes(std::span(inputs).subspan(1));
  if (std::ranges::count(kLookups, op) > 0) {
    return others + std::min(table.bytes, outputs[0].bytes) + outputs[0].bytes;
  }
  if (std::ranges::count(kBags, op) > 0) {
    const Bytes rows = std::accumulate(inputs[1].sizes.begin(), inputs[1].sizes.end(), Bytes{1}, std::multiplies());
    const Bytes row = table.bytes / std::max<Bytes>(table.sizes[0], 1);
    return others + (std::min(rows, table.sizes[0]) * row) + total_bytes(outputs);
  }
  return std::ranges::count(kUpdates, op) > 0 ? others + std::min(table.bytes, inputs.back().bytes) : 0;
}

}  // namespace cleave
