#pragma once

#include <cleave/inputs.h>

#include "runtime/executor/request.h"

namespace cleave {

/// Tells a request that runs out of memory that its inputs are larger than the plan's, if they are.
class OversizeNotes {
 public:
  OversizeNotes(const Plan& plan, const std::string& method);

  /// `reply`, with the note added to such an error. The request runs in `pieces` micro-batches.
  [[nodiscard]] Reply add_to(Reply reply, const Inputs& arguments, std::int64_t pieces) const;

 private:
  std::vector<std::vector<std::int64_t>> planned_;  ///< For each example, the elements of each of its tensors.
};

}  // namespace cleave
