#pragma once

#include <unordered_set>

#include "ir/program.h"

namespace cleave {

/// A copy of part of a module, in new classes that have no methods yet.
struct Trimmed {
  jit::Module root;
  /// The modules that can be given methods, by path. One that defines `__getstate__` keeps its class, and all it holds.
  std::unordered_map<std::string, jit::Module> modules;
  std::vector<c10::IValue> constants;  ///< The copies of the `constants` given to `trim`, in order.
};

/// Copies the weights and submodules at the `used` paths, all under the `reserved` paths, and the plain attributes of
/// the modules that stay. Of a storage, only the parts that those tensors and `constants` view are copied.
Trimmed trim(const jit::Module& module, const std::unordered_set<std::string>& used,
             const std::vector<std::string>& reserved, const std::vector<c10::IValue>& constants);

}  // namespace cleave
