#pragma once

#include <string>
#include <unordered_map>
#include <unordered_set>

#include "ir/program.h"

namespace cleave::exported {

/// Builds the modules that hold an exported program's weights, at the paths that they had in the model.
class ModuleTree {
 public:
  enum class Role : std::uint8_t {
    kParameter,
    kBuffer,
    kAttribute,  ///< A constant, or a buffer that is not persistent. It is left out of `state_dict`.
  };

  /// `training` is the mode that the modules start in.
  ModuleTree(std::shared_ptr<jit::CompilationUnit> unit, bool training);

  /// The module at a path. It is made, with those around it, if it is missing.
  jit::Module module_at(const std::string& path);

  /// Adds a weight, unless it is there already, and returns its path. That differs from `path` if another tensor has
  /// it.
  std::string add_weight(std::string path, const at::Tensor& tensor, Role role);

  /// Emits the read of a submodule or an attribute. `reads` has the graph's earlier ones, with `self` under "".
  jit::Value* emit_read(const std::string& path, std::unordered_map<std::string, jit::Value*>& reads) const;

  [[nodiscard]] const std::unordered_set<std::string>& module_paths() const { return module_paths_; }

 private:
  jit::Module new_module(const std::string& path);
  void add_attribute(const std::string& path, const c10::IValue& value, Role role);

  std::shared_ptr<jit::CompilationUnit> unit_;
  bool training_;
  /// Everything by its path. LibTorch finds an attribute by scanning its class, which is slow for a long Sequential.
  std::unordered_map<std::string, c10::IValue> attributes_;
  std::unordered_set<std::string> module_paths_;
};

}  // namespace cleave::exported
