#pragma once

#include "kernels/code.h"

namespace cleave {

/// Rows of elements, as at::TensorIterator hands them out. For each stream it has a pointer, a stride in bytes along
/// a row, and after all of those a stride from row to row.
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

/// The last pass of a layer norm, over rows that follow one another in memory. All is of one dtype.
struct Normalising {
  c10::ScalarType dtype;
  const char* input;
  char* result;        ///< It may be the input.
  const char* weight;  ///< These two may be null.
  const char* bias;
  std::array<const char*, 2> upcoming;  ///< As many rows that will be read next, and are fetched meanwhile.
  std::int64_t columns;
  double epsilon;
  std::span<const Moments> rows;
};

/// The kernels, as compiled for one instruction set.
struct Machine {
  const char* name;

  /// `constants` are the values of the code's. An output may be an input whose last use comes before its own.
  void (*run)(const Code& code, const double* constants, const Patch& patch);

  /// Of each of `rows` rows that follow one another in memory.
  void (*measure)(c10::ScalarType dtype, const void* data, std::int64_t columns, std::int64_t rows, Moments* results);

  void (*normalise)(const Normalising& work);
};

/// Those that this processor can run, from the portable one to the widest.
std::vector<const Machine*> available_machines();

/// The one that matches ATen's own choice, which the variable ATEN_CPU_CAPABILITY can lower.
const Machine& best_machine();

}  // namespace cleave
