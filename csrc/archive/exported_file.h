#pragma once

#include <filesystem>
#include <optional>

#include "transform/placed/placed_program.h"

/// The .pt2 archives of torch.export.save.
namespace cleave {

/// The records of an archive whose one program is called "model", as torch.export.save calls it.
inline constexpr const char* kProgramRecord = "models/model.json";
inline constexpr const char* kSampleRecord = "data/sample_inputs/model.pt";
inline constexpr const char* kWeightsFolder = "data/weights/";
inline constexpr const char* kConstantsFolder = "data/constants/";
inline constexpr const char* kWeightsTable = "model_weights_config.json";
inline constexpr const char* kConstantsTable = "model_constants_config.json";
/// A placed program's plan, and the program that it was made from. PyTorch ignores both.
inline constexpr const char* kPlanRecord = "cleave/plan.json";
inline constexpr const char* kSourceRecord = "cleave/source.json";

struct ExportedLoad {
  bool is_mapped = false;  ///< The weights stay in the file, and nothing may write to them.
  std::optional<c10::Device> location{};
  bool as_before_placing = false;  ///< Of a placed program, import the one that it was made from.
};

/// Imports the program in a .pt2 file. A placed one carries its plan, as a split module does.
jit::Module read_exported(const std::filesystem::path& path, const ExportedLoad& how);

/// Writes a placed program atomically. `module` is the imported source, with its sample inputs and extra files.
void write_exported(const jit::Module& module, const exported::PlacedProgram& program, const Plan& plan,
                    const std::filesystem::path& path);

}  // namespace cleave
