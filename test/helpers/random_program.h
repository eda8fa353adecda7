#pragma once

#include "helpers/modules.h"

namespace cleave::test {

/// A module over 4x4 tensors with views, in-place writes, lists, dicts, state, branches, loops, random draws,
/// exceptions, gradients, generators of its own, optional attributes, expanded views, and results that may alias.
struct RandomProgram {
  std::string source;
  std::vector<Inputs> calls;  ///< The first never raises.

  /// A new module each time, in its first state.
  [[nodiscard]] Module module(std::vector<std::pair<std::string, c10::IValue>> more_attributes = {}) const;

  /// False for the rare program on which LibTorch's interpreter fails with an internal error, unsplit.
  [[nodiscard]] bool runs() const;
};

RandomProgram random_program(unsigned seed);

/// The seeds to try: `quick` of them, or as many as CLEAVE_TEST_SEEDS says, from CLEAVE_TEST_FIRST_SEED.
std::vector<unsigned> seeds(unsigned quick);

}  // namespace cleave::test
