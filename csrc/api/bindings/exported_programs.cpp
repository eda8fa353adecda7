// The operators through which torch_cleave imports programs from torch.export.

#include <torch/library.h>

#include "api/storage.h"
#include "export/importer.h"
#include "frontend/example_json.h"
#include "support/guard.h"

namespace cleave {
namespace {

using Texts = std::vector<std::string>;
using WeightsByPath = c10::Dict<std::string, at::Tensor>;

/// The first four have an entry for each method. `modes` is known for a model that was exported just now.
c10::IValue import_programs(const Texts& names, const Texts& programs, const Texts& samples,
                            const c10::List<WeightsByPath>& weights, bool training,
                            const std::optional<c10::Dict<std::string, bool>>& modes, bool only_conditions) {
  std::vector<exported::MethodToImport> methods;
  methods.reserve(names.size());
  for (std::size_t i = 0; i < names.size(); ++i) {
    methods.push_back({names[i], programs.at(i), samples.at(i),
                       [own = weights.get(i)](const std::string& path) { return own.at(path); }});
  }
  exported::ImportOptions options{.only_conditions = only_conditions};
  if (modes) {
    exported::Modes& known = options.modes.emplace();
    known.training = training;
    for (const auto& entry : *modes) {
      known.required[entry.key()] = entry.value();
    }
  }
  try {
    return guarded("read it", [&] { return exported::import_methods(std::move(methods), options)._ivalue(); });
  } catch (const Error& error) {
    fail("cannot import the exported program: {}", error.what());
  }
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(cleave, library) {
  library.def(
      "_import(str[] names, str[] programs, str[] samples, Dict(str, Tensor)[] weights, bool training, "
      "Dict(str, bool)? modes, bool only_conditions) -> Any",
      import_programs);
  library.def("_stand_in_example(str outline) -> Any", [](const std::string& outline) {
    return c10::IValue(c10::ivalue::Tuple::create(stand_in_example(outline)));
  });
  library.def("_load_with_stages(str path) -> Any",
              [](const std::string& path) { return c10::IValue(load_with_stages(path)._ivalue()); });
}

}  // namespace cleave
