#pragma once

#include "kernels/isa/stores.h"

namespace cleave::CPU_CAPABILITY {

inline void fold_norm(const BatchNorm& norm, float* scale, float* shift) {
  by_vectors(norm.channels, [&](std::int64_t at, auto lanes) {
    const auto load_or = [&](const float* vector, float absent) {
      return vector == nullptr ? Floats(absent) : lanes.load(vector + at);
    };
    const Floats factor = load_or(norm.weight, 1) / (lanes.load(norm.variance + at) + Floats(norm.epsilon)).sqrt();
    lanes.store(factor, scale + at);
    lanes.store(
        at::vec::fmadd(load_or(norm.earlier_bias, 0) - lanes.load(norm.mean + at), factor, load_or(norm.bias, 0)),
        shift + at);
  });
}

C10_ALWAYS_INLINE void store_row(const DenseRows& input, std::int64_t row, Floats factor, const Store& store) {
  const float* const from = input.data + (row * input.stride);
  by_vectors(input.columns,
             [&](std::int64_t at, auto lanes) { ColumnStore(store, at, lanes)(row, lanes.load(from + at) * factor); });
}

// These take copies, which the compiler knows that no store changes.

[[gnu::flatten]] inline void store_rows(const DenseRows& input, const Store& store) {
  const DenseRows own_input = input;
  const Store own_store = store;
  for (std::int64_t row = 0; row < own_input.rows; ++row) {
    store_row(own_input, row, Floats(1), own_store);
  }
}

[[gnu::flatten]] inline void rms_norm(const DenseRows& input, float epsilon, const Store& store) {
  const DenseRows own_input = input;
  const Store own_store = store;
  for (std::int64_t row = 0; row < own_input.rows; ++row) {
    const float* const from = own_input.data + (row * own_input.stride);
    std::array<Floats, 2> squares{Floats(0), Floats(0)};  // They take turns, so that neither waits for the other.
    by_vectors(own_input.columns, [&](std::int64_t at, auto lanes) {
      const Floats x = lanes.load(from + at);
      squares = {squares[1], at::vec::fmadd(x, x, squares[0])};
    });
    const float mean = sum_of_lanes(squares[0] + squares[1]) / static_cast<float>(own_input.columns);
    store_row(own_input, row, Floats(1 / std::sqrt(mean + epsilon)), own_store);
  }
}

/// e^x for x up to 0. It gives 0 in place of a subnormal number, which would slow down the product that reads it.
C10_ALWAYS_INLINE Floats exp_of_negative(Floats x) {
  const Floats least(-80);
  const auto [shifted, rest] = split_exp(at::vec::clamp_min(x, least));
  return Floats::blendv((rest + Floats(1)) * power_of_two(shifted), Floats(0), x < least);
}

[[gnu::flatten]] inline void softmax(const Softmax& work) {
  constexpr float kMasked = -std::numeric_limits<float>::infinity();
  for (std::int64_t row = 0; row < work.input.rows; ++row) {
    const float* const from = work.input.data + (row * work.input.stride);
    float* const to = work.result + (row * work.input.stride);
    const std::int64_t count = std::min(work.input.columns, work.visible + row);
    // A NaN gets past the maximum, and spreads through the sum.
    Floats largest(kMasked);
    by_vectors(count, [&](std::int64_t at, auto lanes) {
      largest = at::vec::clamp_min(largest, lanes.load(from + at, Floats(kMasked)));
    });
    const float top =
        at::vec::vec_reduce_all<float>([](Floats a, Floats b) { return at::vec::clamp_min(a, b); }, largest);
    const Floats origin(top == kMasked && work.zeros_if_all_masked ? 0 : top);
    Floats sums(0);
    by_vectors(count, [&](std::int64_t at, auto lanes) {
      const Floats power = exp_of_negative(lanes.load(from + at, Floats(kMasked)) - origin);
      lanes.store(power, to + at);
      sums = sums + power;
    });
    const float sum = sum_of_lanes(sums);
    const Floats share(sum == 0 ? 0 : 1 / sum);
    by_vectors(count, [&](std::int64_t at, auto lanes) { lanes.store(lanes.load(to + at) * share, to + at); });
    std::fill(to + count, to + work.input.columns, 0.0F);
  }
}

[[gnu::flatten]] inline void lstm_cell(const float* gates, std::int64_t width, float* cell, float* hidden) {
  by_vectors(width, [&](std::int64_t at, auto lanes) {
    const auto gate = [&](int number) { return lanes.load(gates + (number * width) + at); };
    const Floats state =
        (lanes.load(cell + at) / one_plus_exp(gate(1).neg())) + (tanh(gate(2)) / one_plus_exp(gate(0).neg()));
    lanes.store(state, cell + at);
    lanes.store(tanh(state) / one_plus_exp(gate(3).neg()), hidden + at);
  });
}

[[gnu::flatten]] inline void gru_cell(const float* from_input, const float* from_state, std::int64_t width,
                                      float* hidden) {
  by_vectors(width, [&](std::int64_t at, auto lanes) {
    const auto input = [&](int gate) { return lanes.load(from_input + (gate * width) + at); };
    const auto state = [&](int gate) { return lanes.load(from_state + (gate * width) + at); };
    const Floats fresh = tanh(input(2) + (state(2) / one_plus_exp((input(0) + state(0)).neg())));
    lanes.store(fresh + ((lanes.load(hidden + at) - fresh) / one_plus_exp((input(1) + state(1)).neg())), hidden + at);
  });
}

}  // namespace cleave::CPU_CAPABILITY
