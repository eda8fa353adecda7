#pragma once

#include <cleave/inputs.h>

#include <optional>
#include <string>

#include "ir/program.h"

namespace cleave::rows {

/// The two sizes of the batch that a proof tries. Any two would do that are above 1, which broadcasts.
inline constexpr std::array<std::int64_t, 2> kTrialRows{5, 7};

/// Proves that a method treats the rows of a batch apart: that each row of its results is what the same row of its
/// arguments would give alone.
///
/// It runs the method on shapes, for two sizes of the batch side by side. A dimension or a number that differs between
/// the two holds the batch. Each operator on such a tensor must keep that dimension, by the sharding rules, and such a
/// number may only become a size. Branches and loops are followed, so a proof holds for the arguments' other sizes and
/// values as they are.
///
///   x [5|7, 8] -> linear -> [5|7, 4] -> softmax(dim=1)   proved
///   x [5|7, 8] -> linear -> [5|7, 4] -> softmax(dim=0)   not: the rule leaves dimension 0 whole
class Prover {
 public:
  Prover(const jit::Module& module, const std::string& method);

  /// `trials` are the arguments as meta tensors, with `kTrialRows` rows in those that are the batch. Returns why there
  /// is no proof, or nothing if there is. The method must have no side effects.
  [[nodiscard]] std::optional<std::string> objection(const std::array<Inputs, 2>& trials) const;

 private:
  jit::Module module_;
  std::shared_ptr<jit::Graph> graph_;
};

}  // namespace cleave::rows
