// LSTMs and GRUs. One product gives the inputs' share of the gates for all steps, and then each step adds the state's.

#include <c10/util/strides.h>

#include <algorithm>

#include "kernels/layers/layer.h"
#include "kernels/layers/matrices.h"

namespace cleave::layers {
namespace {

/// One direction of one layer. Its tensors are indexed by step, sequence and feature, or by the last two.
struct RecurrentPass {
  at::Tensor input;
  std::span<const at::Tensor> weights;  ///< For the input and for the state, and then their biases, if any.
  bool is_reversed;
  at::Tensor output;
  at::Tensor hidden;  ///< Contiguous, as is `cell`. Both start as the first state, and end as the last.
  at::Tensor cell;    ///< Undefined in a GRU.
};

void run_pass(RecurrentPass pass, const LayerRoutines& routines) {
  const std::int64_t steps = pass.output.size(0);
  const std::int64_t batch = pass.output.size(1);
  const std::int64_t width = pass.output.size(2);
  const std::int64_t columns = pass.weights[0].size(0);
  const at::Tensor gates = allocate({steps + 1, batch, columns}, {batch * columns, columns, 1}, c10::kFloat, c10::kCPU);
  auto* const from_inputs = gates.mutable_data_ptr<float>();
  float* const current = from_inputs + (steps * gates.stride(0));
  std::shared_ptr<const Tensors> packed;
  const bool has_biases = pass.weights.size() == 4;

  Epilogue into_gates({from_inputs, columns});
  into_gates.scale_and_shift({}, has_biases ? pass.weights[2] : at::Tensor());
  multiply(rows_of(pass.input), weight_side(pass.weights[0], /*transposed=*/true, steps * batch, routines, packed),
           into_gates, routines);

  const RightSide recurrent =
      weight_side(pass.weights[1], /*transposed=*/true, batch, routines, packed, Uses::kInEachStep);
  const LeftSide state = rows_of(pass.hidden);
  auto* const hidden = pass.hidden.mutable_data_ptr<float>();
  auto* const cell = pass.cell.defined() ? pass.cell.mutable_data_ptr<float>() : nullptr;
  auto* const output = pass.output.mutable_data_ptr<float>();
  for (std::int64_t done = 0; done < steps; ++done) {
    const std::int64_t step = pass.is_reversed ? steps - 1 - done : done;
    const float* const from_input = from_inputs + (step * gates.stride(0));
    Epilogue into_current({.data = current,
                           .stride = columns,
                           .residual = cell == nullptr ? nullptr : from_input,
                           .residual_stride = columns});
    into_current.scale_and_shift({}, has_biases ? pass.weights[3] : at::Tensor());
    multiply(state, recurrent, into_current, routines);
    for (std::int64_t row = 0; row < batch; ++row) {
      if (cell == nullptr) {
        routines.gru_cell(from_input + (row * columns), current + (row * columns), width, hidden + (row * width));
      } else {
        routines.lstm_cell(current + (row * columns), width, cell + (row * width), hidden + (row * width));
      }
      std::copy_n(hidden + (row * width), width,
                  output + (step * pass.output.stride(0)) + (row * pass.output.stride(1)));
    }
  }
}

}  // namespace

std::optional<Tensors> run_recurrent(const LayerCall& call) {
  const Operands operands = call.operands(0);
  const bool is_lstm = operands.name() == "lstm";
  const Tensors states = is_lstm ? operands.tensors(1) : Tensors{operands.tensor(1)};
  const Tensors weights = operands.tensors(2);
  const std::int64_t each = operands.number(3) == 0 ? 2 : 4;
  const auto layers = static_cast<std::int64_t>(operands.number(4).value_or(0));
  const std::int64_t directions = operands.number(7) == 0 ? 1 : 2;
  const bool is_batch_first = operands.number(8) != 0;
  const auto is_of_floats = [](const at::Tensor& tensor, std::int64_t rank) {
    return suits_layers(tensor) && tensor.scalar_type() == c10::kFloat && tensor.dim() == rank;
  };
  if (!is_of_floats(operands.tensor(0), 3) || states.size() != (is_lstm ? 2U : 1U) || !is_of_floats(states[0], 3) ||
      !is_of_floats(states.back(), 3) || layers < 1 || std::ssize(weights) != layers * directions * each ||
      (operands.number(5) != 0 && operands.number(6) != 0)) {
    return std::nullopt;
  }
  at::Tensor input = is_batch_first ? operands.tensor(0).transpose(0, 1) : operands.tensor(0);
  const std::int64_t width = states[0].size(2);
  if (states[0].sizes() != c10::IntArrayRef{layers * directions, input.size(1), width} ||
      states.back().sizes() != states[0].sizes()) {
    return std::nullopt;
  }
  for (std::int64_t at = 0; at < std::ssize(weights); ++at) {
    const std::int64_t from_below = at < directions * each ? input.size(2) : directions * width;
    if (!is_of_floats(weights[at], at % each < 2 ? 2 : 1) || weights[at].size(0) != (is_lstm ? 4 : 3) * width ||
        (at % each < 2 && weights[at].size(1) != (at % each == 0 ? from_below : width))) {
      return std::nullopt;
    }
  }

  const at::Tensor hidden = states[0].detach().clone(c10::MemoryFormat::Contiguous);
  const at::Tensor cell = is_lstm ? states[1].detach().clone(c10::MemoryFormat::Contiguous) : at::Tensor();
  const std::array sizes{input.size(0), input.size(1), directions * width};
  for (std::int64_t layer = 0; layer < layers; ++layer) {
    const at::Tensor output = allocate(sizes, c10::contiguous_strides(sizes), c10::kFloat, c10::kCPU);
    for (std::int64_t direction = 0; direction < directions; ++direction) {
      const std::int64_t number = (layer * directions) + direction;
      run_pass({input, std::span(weights.data() + (number * each), each), direction == 1,
                output.narrow(2, direction * width, width), hidden[number], is_lstm ? cell[number] : cell},
               call.routines());
    }
    input = output;
  }
  return Tensors{is_batch_first ? input.transpose(0, 1) : input, hidden, cell};
}

}  // namespace cleave::layers
