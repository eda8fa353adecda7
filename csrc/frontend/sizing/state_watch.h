#pragma once

#include <string>

#include "frontend/sizing/frame.h"

namespace cleave {

/// Tells what a module's state is like between two calls, as far as the sizes of the next call may depend on it.
class StateWatch {
 public:
  StateWatch(const MethodAnalysis& method, Frame& frame);

  /// A hash of the tensors' shapes and the containers' lengths, and of the numbers if any may steer a size or a branch.
  [[nodiscard]] std::string form() const;

  [[nodiscard]] const c10::IValue& module() const { return module_; }

 private:
  c10::IValue module_;  ///< None if the method can only overwrite the elements of tensors.
  bool numbers_steer_ = false;
};

}  // namespace cleave
