#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "export/schema.h"

/// Turns programs from torch.export into a TorchScript module, which the rest of Cleave treats as any other.
namespace cleave::exported {

/// What a module keeps of the program that its `forward` was imported from. None of it is saved with the module.
struct Source {
  std::string program{};              ///< The JSON.
  std::string sample{};               ///< The export's example, as torch.save writes `(args, kwargs)`. It may be empty.
  std::vector<c10::IValue> hinted{};  ///< Arguments of the export's sizes, whose tensors have no data.
};

struct MethodToImport {
  std::string name = "forward";
  std::string program{};
  std::string sample{};
  /// Gives the parameter, buffer or constant at a path of the model. The module holds that tensor, and no copy.
  std::function<at::Tensor(const std::string& path)> weight{};
};

/// An exported graph has each module's mode, training or eval, baked in. The imported method raises in another.
struct Modes {
  bool training = false;                   ///< The mode of the modules that are not listed.
  std::map<std::string, bool> required{};  ///< By module path: those whose mode the graph depends on.
};

struct ImportOptions {
  std::optional<c10::Device> location{};  ///< Replaces every device that the graphs name.
  std::optional<Modes> modes{};           ///< If they are not known, they are told from the operators' arguments.
  bool only_conditions = false;  ///< The methods check their arguments, and return None. The module has no weights.
};

/// Builds one module with a method for each program. Throws for what it cannot import, by name.
jit::Module import_methods(std::vector<MethodToImport> methods, const ImportOptions& options);

/// Null unless the module came straight from `import_methods`.
const Source* source_of(const jit::Module& module);

/// An input of a graph that is no argument of the model.
struct WeightSpec {
  std::string path;
  bool is_parameter = false;
  bool is_persistent = true;  ///< It is in the `state_dict`.
};

/// Reads an entry of `input_specs`. Nothing for an argument of the model.
std::optional<WeightSpec> read_weight_spec(const JsonView& spec);

}  // namespace cleave::exported
