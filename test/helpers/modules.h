#pragma once

#include <cleave/cleave.h>
#include <cleave/sim.h>
#include <gtest/gtest.h>

#include <filesystem>
#include <functional>
#include <string>
#include <vector>

namespace cleave::test {

using torch::jit::Module;

/// Normal numbers that depend only on `seed`.
at::Tensor normal(c10::IntArrayRef sizes, int seed = 0);

/// A scripted module. Tensors among `attributes` become buffers. One whose name starts with "maybe" is an optional
/// tensor.
Module script(const std::string& source, const std::vector<std::pair<std::string, c10::IValue>>& attributes = {});

/// sim:0, sim:1 and so on, each with this limit.
Config on_sims(int count, std::optional<std::int64_t> memory = std::nullopt);

/// A plan that puts each operator on one of `count` simulated devices at random, and runs them in a random order,
/// as far as the constraints allow. In CUDA mode, it also sends tensors early at random.
Plan scattered_plan(const Module& module, const Inputs& example, int count, unsigned seed, bool fuse = false,
                    const Plan::Cuts& cuts = {});

Module reloaded(const Module& module, std::optional<c10::Device> map_location = std::nullopt);

c10::IValue deep_copy(const c10::IValue& value);

/// Compares tensors, on whatever device, and containers and modules in depth.
testing::AssertionResult same(const c10::IValue& expected, const c10::IValue& actual);

/// Makes each call on both modules, and compares results, exceptions, arguments and state.
testing::AssertionResult behaves_alike(const Module& original, const Module& split, const std::vector<Inputs>& calls,
                                       const std::string& method = "forward");

/// The same, but the executor has faults of its own, such as dropping a write that a loop carries. So where the
/// original changes its behaviour when it is optimised, the split may agree with either form.
testing::AssertionResult behaves_alike(const std::function<Module()>& make_original,
                                       const std::function<Module()>& make_split, const std::vector<Inputs>& calls);

/// Runs a split of `original` on the example, and checks each simulated device's peak against the plan's.
/// A device with segments is capped at that peak, and must not run out of memory.
testing::AssertionResult stays_within(const Module& original, const Plan& plan, const Inputs& example);

/// Puts the simulated devices in a mode for as long as it lives.
class SimMode {
 public:
  explicit SimMode(sim::Mode mode) { sim::set_mode(mode); }
  SimMode(const SimMode&) = delete;
  SimMode& operator=(const SimMode&) = delete;
  SimMode(SimMode&&) = delete;
  SimMode& operator=(SimMode&&) = delete;
  ~SimMode() { sim::set_mode(sim::Mode::kPlain); }
};

/// A folder that goes away with the object.
class Scratch {
 public:
  Scratch();
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  Scratch(Scratch&&) = delete;
  Scratch& operator=(Scratch&&) = delete;
  ~Scratch();

  std::filesystem::path operator/(const std::string& name) const { return path_ / name; }

 private:
  std::filesystem::path path_;
};

}  // namespace cleave::test
