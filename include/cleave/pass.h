#pragma once

#include <cleave/config.h>
#include <cleave/plan.h>
#include <torch/csrc/jit/api/compilation_unit.h>
#include <torch/csrc/jit/ir/ir.h>

#include <memory>

/// Cleave as a pass over graphs. A graph cannot move its module's weights, so it keeps a copy of each on its device.
/// A copy is refreshed after any write to its weight, and after its attribute is rebound.
namespace cleave {

/// Replaces `graph` with one that calls a function of `unit` for each stage; `unit` must outlive it. The new graph
/// runs in this process, and cannot be saved. If this throws, `graph` is as it was.
///
/// `example` has a value for each of the graph's inputs, the module included. It may be empty if all the inputs
/// are tensors with complete types.
CLEAVE_API Plan split_graph(std::shared_ptr<torch::jit::Graph>& graph, const Inputs& example, const Config& config,
                            torch::jit::CompilationUnit& unit);

/// Keeps the pass registered. When it ends, modules run whole again, and their device copies are freed.
class PassGuard {
 public:
  CLEAVE_API ~PassGuard();
  PassGuard(PassGuard&&) noexcept = default;
  PassGuard& operator=(PassGuard&&) = delete;
  PassGuard(const PassGuard&) = delete;
  PassGuard& operator=(const PassGuard&) = delete;

 private:
  friend CLEAVE_API PassGuard register_pass(const Config& config);
  explicit PassGuard(std::shared_ptr<const Config> config) : config_(std::move(config)) {}

  std::shared_ptr<const Config> config_;
};

/// Registers the pass with the graph executor, for all threads. A module's first call still runs whole, while the
/// executor profiles it; the second is planned from its own arguments. The newest guard's config holds.
/// docs/pass.md has the rules.
[[nodiscard]] CLEAVE_API PassGuard register_pass(const Config& config);

/// Refreshes every copy of a weight on its next use. Call it after a write through a kept pointer to a weight that is
/// not on the host. docs/pass.md has the rules.
CLEAVE_API void invalidate();

}  // namespace cleave
