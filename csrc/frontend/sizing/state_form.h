#pragma once

#include <optional>
#include <string>

#include "frontend/sizing/frame.h"

namespace cleave {

/// What a module's state is like between two calls, as far as the sizes of the next call may depend on it.
struct StateForm {
  std::string shapes;               ///< A hash of the tensors' shapes and the containers' lengths.
  std::string numbers;              ///< A hash of the numbers and flags.
  std::optional<Bytes> bytes_made;  ///< By the call before. Nothing before the first call.

  /// Whether the call between `earlier` and this state is like all that follow. A number that changed, such as a count
  /// of calls, is taken to be harmless once two calls in a row have made as many bytes.
  [[nodiscard]] bool repeats(const StateForm& earlier) const {
    return shapes == earlier.shapes && (numbers == earlier.numbers || bytes_made == earlier.bytes_made);
  }
};

StateForm form_of_state(const MethodAnalysis& method, Frame& frame);

/// The bytes that the steps from `first_step` on allocate.
Bytes bytes_made(const TaskGraph& graph, std::size_t first_step);

}  // namespace cleave
