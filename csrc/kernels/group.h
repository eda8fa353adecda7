#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/core/function.h>

#include <mutex>

#include "kernels/norm.h"
#include "kernels/recipe.h"

namespace cleave {

/// Runs a group of fused operators, given by its recipe. Thread-safe.
class FusedKernel {
 public:
  /// Throws if the recipe is damaged.
  explicit FusedKernel(Recipe recipe);

  /// Returns the kernel for a recipe's text. It is built on first use, and cached for the life of the process.
  static const FusedKernel& of(const std::string& text);

  /// Runs the fused kernel if it supports the arguments, and otherwise the original operators.
  Tensors operator()(Arguments arguments, const Machine& machine = best_machine()) const;

  /// Runs only the fused kernel. Returns nullopt if it does not support the arguments.
  std::optional<Tensors> run_fused(Arguments& arguments, const Machine& machine) const;

  /// Runs the original operators one by one. Even in-place ones change no tensor that the caller can see.
  [[nodiscard]] Tensors run_original(Arguments arguments) const;

 private:
  [[nodiscard]] Tensors run_as_script(Arguments arguments) const;

  Recipe recipe_;
  std::array<std::size_t, 3> counts_;  ///< How many tensors, ints and floats the recipe takes.
  std::vector<c10::OperatorHandle> operators_;
  std::vector<std::size_t> last_use_;  ///< For each input tensor and then each result, the last operation to read it.
  std::unique_ptr<Compiled> elementwise_;
  std::unique_ptr<NormKernel> norm_;
  mutable std::once_flag scripted_;
  mutable std::shared_ptr<torch::jit::Function> script_;
};

/// Does nothing, but a call makes a static link keep the registration of `cleave::fused` and `cleave::fused_many`.
void register_fused_operators();

}  // namespace cleave
