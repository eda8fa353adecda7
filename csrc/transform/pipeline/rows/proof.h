#pragma once

#include <cleave/inputs.h>

#include <functional>
#include <string>

#include "ir/program.h"

namespace cleave::rows {

/// The two sizes of the batch that a proof tries. Any two would do that are above 1, which broadcasts.
inline constexpr std::array<std::int64_t, 2> kTrialRows{5, 7};

/// Whether something holds for a number of rows.
using RowTest = std::function<bool(std::int64_t rows)>;

struct Verdict {
  std::string objection{};  ///< Why there is no proof. Empty if there is one.
  /// The method's checks of the number of rows. A request that fails one must run as it is, to get its error.
  std::vector<RowTest> checks{};
};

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

  /// `trials` are the arguments as meta tensors, with `kTrialRows` rows in those that are the batch. The method must
  /// have no side effects.
  [[nodiscard]] Verdict prove(const std::array<Inputs, 2>& trials) const;

 private:
  jit::Module module_;
  std::shared_ptr<jit::Graph> graph_;
};

}  // namespace cleave::rows
