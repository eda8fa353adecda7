// `embedding_bag` of a few rows, as a sum or a mean. ATen's also makes three tensors that only its gradient needs.

#include <algorithm>
#include <span>

#include "kernels/layers/layer.h"

namespace cleave::layers {
namespace {

constexpr double kSum = 0;
constexpr double kMean = 1;

bool is_dense_vector(const at::Tensor& tensor, c10::ScalarType dtype) {
  return tensor.defined() && tensor.dim() == 1 && tensor.is_contiguous() && tensor.scalar_type() == dtype;
}

template <class Index>
std::optional<Tensors> look_up(const Operands& operands, const LayerRoutines& routines) {
  const at::Tensor& table = operands.tensor(0);
  const std::span<const Index> rows(operands.tensor(1).const_data_ptr<Index>(), operands.tensor(1).numel());
  const std::span<const Index> starts(operands.tensor(2).const_data_ptr<Index>(), operands.tensor(2).numel());
  const bool has_last_end = operands.number(7) != 0;
  const std::int64_t bags = std::ssize(starts) - (has_last_end ? 1 : 0);
  if (bags < 1 || starts.front() != 0 || !std::ranges::is_sorted(starts) || starts.back() > std::ssize(rows) ||
      (has_last_end && starts.back() != std::ssize(rows)) ||
      std::ranges::any_of(rows, [&](Index row) { return row < 0 || row >= table.size(0); })) {
    return std::nullopt;
  }

  const std::int64_t width = table.size(1);
  const auto* const data = table.const_data_ptr<float>();
  const bool is_mean = operands.number(4) == kMean;
  at::Tensor result = allocate({bags, width}, {width, 1}, c10::kFloat, c10::kCPU);
  auto* sums = result.mutable_data_ptr<float>();
  for (std::int64_t bag = 0; bag < bags; ++bag, sums += width) {
    const std::int64_t end = bag + 1 < std::ssize(starts) ? starts[bag + 1] : std::ssize(rows);
    std::fill_n(sums, width, 0.0F);
    for (std::int64_t at = starts[bag]; at < end; ++at) {
      routines.store_rows({data + (rows[at] * table.stride(0)), 0, 1, width}, {.data = sums, .residual = sums});
    }
    if (const auto count = static_cast<float>(end - starts[bag]); is_mean && count > 1) {
      std::transform(sums, sums + width, sums, [=](float sum) { return sum / count; });
    }
  }
  return Tensors{std::move(result)};
}

}  // namespace

std::optional<Tensors> run_lookup(const LayerCall& call) {
  // The table, the rows, the bags' starts, scale_grad_by_freq, mode, sparse, the rows' factors, include_last_offset,
  // and in one overload padding_idx.
  const Operands operands = call.operands(0);
  const at::Tensor& table = operands.tensor(0);
  const at::Tensor& rows = operands.tensor(1);
  const c10::ScalarType index = rows.defined() && rows.scalar_type() == c10::kInt ? c10::kInt : c10::kLong;
  if (!suits_layers(table) || table.scalar_type() != c10::kFloat || table.dim() != 2 || table.stride(1) != 1 ||
      !is_dense_vector(rows, index) || !is_dense_vector(operands.tensor(2), index) ||
      rows.numel() * table.size(1) > kLargestLookup || (operands.size() > 8 && !operands.is_none(8))) {
    return std::nullopt;
  }
  if ((operands.number(4) != kSum && operands.number(4) != kMean) || !operands.is_none(6)) {
    return std::nullopt;
  }
  return index == c10::kInt ? look_up<std::int32_t>(operands, call.routines())
                            : look_up<std::int64_t>(operands, call.routines());
}

}  // namespace cleave::layers
