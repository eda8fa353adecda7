#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/core/function.h>

#include <mutex>

#include "kernels/norm.h"
#include "kernels/recipe.h"

namespace cleave {

/// A fused group, ready to run. Threads may share one.
class FusedKernel {
 public:
  /// Throws if the recipe is damaged.
  explicit FusedKernel(Recipe recipe);

  /// The one for a recipe's text, which lasts as long as the process.
  static const FusedKernel& of(const std::string& text);

  /// Runs the kernel if it takes the arguments, and otherwise the original operators.
  Tensors operator()(Arguments arguments, const Machine& machine = best_machine()) const;

  /// Nothing, if the kernel does not take the arguments.
  std::optional<Tensors> run_fused(Arguments& arguments, const Machine& machine) const;

  /// Changes no tensor that the caller can see, although the operators may work in place.
  [[nodiscard]] Tensors run_original(Arguments arguments) const;

 private:
  [[nodiscard]] Tensors run_as_script(Arguments arguments) const;

  Recipe recipe_;
  std::array<std::size_t, 3> counts_;  ///< Of the tensors, the integers and the floats that it takes.
  std::vector<c10::OperatorHandle> operators_;
  std::vector<std::size_t> last_use_;  ///< For each tensor and then each operation, the last operation that reads it.
  std::unique_ptr<Compiled> elementwise_;
  std::unique_ptr<NormKernel> norm_;
  mutable std::once_flag scripted_;
  mutable std::shared_ptr<torch::jit::Function> script_;
};

/// Makes sure of `cleave::fused` and `cleave::fused_many` in a program that links Cleave's parts statically.
void register_fused_operators();

}  // namespace cleave
