#pragma once

#include <cleave/config.h>
#include <cleave/dependency_index.h>
#include <cleave/device.h>
#include <cleave/error.h>
#include <cleave/fuse.h>
#include <cleave/pass.h>
#include <cleave/pipeline.h>
#include <cleave/plan.h>
#include <cleave/profile.h>
#include <cleave/prune.h>
#include <torch/csrc/jit/api/module.h>

#include <filesystem>
#include <optional>

/// No function here changes the module, its state, the example or the random generator.
/// All throw cleave::Error.
namespace cleave {

/// Chooses a device for each node. `example` is for `forward`; leave it empty to split `config.methods` alone.
/// For a module from a .pt2 file, an empty example stands for the file's own.
/// The devices need not be present when their memory is given.
CLEAVE_API Plan plan(const torch::jit::Module& module, const Inputs& example, const Config& config);

/// The same for the model in a file, whose weights stay there: it may be larger than the host's memory.
CLEAVE_API Plan plan(const std::filesystem::path& model, const Inputs& example, const Config& config);

/// Times each node on each of `config.devices`, which must be present, and the transfers between them.
/// The host holds the model meanwhile, and a device holds one node at a time.
CLEAVE_API Profile profile(const torch::jit::Module& module, const Inputs& example, const Config& config);

/// Verifies a plan that was edited, and computes its stages and figures anew. Any other plan comes back as it is.
/// It sizes the model on tensors like those that it was planned on, unless `example` gives `forward` others.
CLEAVE_API Plan revise(const torch::jit::Module& module, const Plan& plan, const Inputs& example = {});

/// A drop-in for `module` that runs as planned, with its own copy of the weights on the plan's devices.
/// Refuses a plan that was made for another model, and revises one that was edited.
CLEAVE_API torch::jit::Module apply(const torch::jit::Module& module, const Plan& plan);

/// `plan`, then `apply`.
CLEAVE_API torch::jit::Module split(const torch::jit::Module& module, const Inputs& example, const Config& config);

/// The plan that a split module carries, or nothing for any other module.
CLEAVE_API std::optional<Plan> plan_of(const torch::jit::Module& module);

/// Loads a TorchScript file, or imports a .pt2 file. Each weight goes straight to where the file says, or to
/// `map_location`.
CLEAVE_API torch::jit::Module load(const std::filesystem::path& path,
                                   std::optional<c10::Device> map_location = std::nullopt);

/// Saves a module atomically, as an ordinary TorchScript file, with the extra files of the one that it came from.
CLEAVE_API void save(const torch::jit::Module& module, const std::filesystem::path& path);

/// Writes the file of `save(apply(module, plan), path)` without touching the plan's devices, which may be absent.
/// For a plan with several ranks it writes one file for each instead, with that rank's weights: "split.rank0.pt" and so
/// on. The files that an earlier split left under that name are removed.
/// To a path that ends in ".pt2", a module from a .pt2 file is written as a placed program: see docs/export.md.
CLEAVE_API void save(const torch::jit::Module& module, const std::filesystem::path& path, const Plan& plan);

/// The same for the model in a file, whose weights are streamed. The two paths may be the same.
CLEAVE_API void save(const std::filesystem::path& model, const std::filesystem::path& path, const Plan& plan);

/// Loads a shared library that registers custom operators or a device backend.
CLEAVE_API void load_library(const std::filesystem::path& path);

}  // namespace cleave
