#pragma once

#include "kernels/code.h"

namespace cleave {

namespace layers {
struct LayerRoutines;
}

/// A 2-D range of elements, as at::TensorIterator hands them out. `data` has a pointer for each stream of the code.
/// `strides` has each stream's stride along a row, and then each stream's stride from row to row, all in bytes.
struct Patch {
  char* const* data;
  const std::int64_t* strides;
  std::int64_t columns;
  std::int64_t rows;
};

struct Moments {
  double mean = 0;
  double variance = 0;  ///< Without Bessel's correction.
};

/// The arguments of a layer norm's last pass, over rows that are contiguous in memory. All tensors have `dtype`.
struct Normalising {
  c10::ScalarType dtype;
  const char* input;
  char* result;        ///< It may be the input.
  const char* weight;  ///< `weight` and `bias` may each be null.
  const char* bias;
  std::array<const char*, 2> upcoming;  ///< The input rows that will be read next, which this pass prefetches.
  std::int64_t columns;
  double epsilon;
  std::span<const Moments> rows;
};

/// The kernels, as compiled for one instruction set.
struct Machine {
  const char* name;

  /// Runs `code`, given its constants' values. An output may share memory with an input that is dead when it is stored.
  void (*run)(const Code& code, const double* constants, const Patch& patch);

  /// Computes the mean and variance of each of `rows` rows that are contiguous in memory.
  void (*measure)(c10::ScalarType dtype, const void* data, std::int64_t columns, std::int64_t rows, Moments* results);

  void (*normalise)(const Normalising& work);

  /// Null for the portable machine, on which LibTorch's own layers are quicker.
  const layers::LayerRoutines* routines;
};

/// The machines that this processor can run, from the portable one to the one with the widest vectors.
std::vector<const Machine*> available_machines();

/// The machine for the instruction set that ATen uses, which the environment variable ATEN_CPU_CAPABILITY can lower.
const Machine& best_machine();

}  // namespace cleave
