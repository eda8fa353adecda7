// Layers that take each row by itself: batch norm on pixels, RMS norm and softmax.

#include <algorithm>

#include "kernels/layers/images.h"
#include "kernels/layers/layer.h"
#include "kernels/layers/matrices.h"
#include "kernels/layouts.h"

namespace cleave::layers {
namespace {

/// Takes the rows of a dense tensor through `compute` and the epilogue, a few at a time.
void by_rows(const at::Tensor& input, std::int64_t columns, const Epilogue& epilogue,
             c10::function_ref<void(const DenseRows&, const Store&)> compute) {
  constexpr std::int64_t kFloatsAtOnce = 4 << 10;
  const at::Tensor floats = input.scalar_type() == c10::kFloat ? input : input.to(c10::kFloat);
  const auto* const data = floats.const_data_ptr<float>();
  const std::int64_t rows = input.numel() / columns;
  const std::int64_t step = std::max<std::int64_t>(kFloatsAtOnce / columns, 1);
  share_work((rows + step - 1) / step, threads_for(8.0 * static_cast<double>(input.numel())), [&](std::int64_t item) {
    const Block block{item * step, std::min(step, rows - (item * step)), 0, columns};
    epilogue.run(block, [&](const Store& store) {
      compute({data + (block.row * columns), columns, block.rows, columns}, store);
    });
  });
}

}  // namespace

std::optional<Tensors> run_batch_norm(const LayerCall& call) {
  const at::Tensor& input = call.operands(0).tensor(0);
  if (!suits_layers(input) || input.dim() != 4 || input.is_contiguous() ||
      !input.is_contiguous(c10::MemoryFormat::ChannelsLast)) {
    return std::nullopt;
  }
  at::Tensor result;
  std::optional<Epilogue> epilogue =
      call.into_images(input.sizes(), input.scalar_type(), original_format(input), result);
  if (!epilogue || !call.add_bias_and_norm({}, result, 1, *epilogue)) {
    return std::nullopt;
  }
  by_rows(input, input.size(1), *epilogue, call.routines().store_rows);
  return Tensors{std::move(result)};
}

std::optional<Tensors> run_rms_norm(const LayerCall& call) {
  const Operands first = call.operands(0);
  const at::Tensor& input = first.tensor(0);
  if (!suits_layers(input) || !input.is_contiguous()) {
    return std::nullopt;
  }
  const bool is_written_out = first.name() == "pow";
  const at::Tensor weight = is_written_out ? at::Tensor() : first.tensor(2);
  std::optional<double> epsilon = is_written_out ? call.operands(2).number(1) : first.number(3);
  if (!is_written_out && first.is_none(3) && input.scalar_type() == c10::kFloat) {
    epsilon = std::numeric_limits<float>::epsilon();
  }
  const c10::DimVector extent = call.operands(is_written_out ? 1 : 0).integers(1);
  const bool is_over_rows = extent.size() == 1 && (is_written_out ? extent[0] == -1 || extent[0] == input.dim() - 1
                                                                  : extent[0] == input.size(-1));
  if (!epsilon || !is_over_rows || !is_vector_or_none(weight, input.size(-1), input.scalar_type())) {
    return std::nullopt;
  }
  at::Tensor result;
  std::optional<Epilogue> epilogue = call.into_rows(input.sizes(), input.scalar_type(), result);
  if (!epilogue) {
    return std::nullopt;
  }
  epilogue->scale_and_shift(weight, {});
  by_rows(input, input.size(-1), *epilogue, [&](const DenseRows& rows, const Store& store) {
    call.routines().rms_norm(rows, static_cast<float>(*epsilon), store);
  });
  return Tensors{std::move(result)};
}

std::optional<Tensors> run_softmax(const LayerCall& call) {
  const Operands operands = call.operands(0);
  const at::Tensor& input = operands.tensor(0);
  if (!suits_layers(input) || !input.is_contiguous() ||
      (operands.number(1) != -1 && operands.number(1) != input.dim() - 1) ||
      !(operands.is_none(2) || operands.number(2) == static_cast<int>(input.scalar_type()))) {
    return std::nullopt;
  }
  at::Tensor result;
  const std::optional<Epilogue> epilogue = call.into_rows(input.sizes(), input.scalar_type(), result);
  if (!epilogue) {
    return std::nullopt;
  }
  by_rows(input, input.size(-1), *epilogue, [&](const DenseRows& rows, const Store& store) {
    call.routines().softmax({rows, store.data});
    if (call.recipe.operations.size() > 1) {
      call.routines().store_rows({store.data, rows.stride, rows.rows, rows.columns}, store);
    }
  });
  return Tensors{std::move(result)};
}

}  // namespace cleave::layers
