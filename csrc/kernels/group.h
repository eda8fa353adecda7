#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/core/function.h>

#include <torch/csrc/jit/ir/ir.h>

#include <mutex>

#include "kernels/layers/layer.h"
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

  /// The original operators as a graph, whose inputs are the tensors, then the ints, then the floats.
  [[nodiscard]] std::shared_ptr<torch::jit::Graph> graph() const;

 private:
  [[nodiscard]] std::optional<Tensors> run_kept(const Arguments& arguments) const;
  [[nodiscard]] Tensors run_as_script(Arguments arguments) const;

  Recipe recipe_;
  std::array<std::size_t, 3> counts_;  ///< How many tensors, ints and floats the recipe takes.
  std::vector<c10::OperatorHandle> operators_;
  std::vector<std::size_t> last_use_;  ///< For each input tensor and then each result, the last operation to read it.
  std::unique_ptr<Compiled> elementwise_;
  std::unique_ptr<NormKernel> norm_;
  std::optional<layers::Layer> layer_;
  mutable std::mutex scripting_;
  mutable std::map<std::vector<bool>, std::shared_ptr<torch::jit::Function>> scripts_;  ///< By which tensors are None.
};

/// Whether a recipe is one that `FusedKernel` takes.
bool has_kernel(const Recipe& recipe);

/// Whether a group works on turned images as they are, and can pass its results on turned.
bool takes_turned_images(const Recipe& recipe);

}  // namespace cleave
