#include <cleave/prune.h>

#include "support/guard.h"
#include "transform/prune/prune.h"

namespace cleave {

jit::Module prune(const jit::Module& module, const std::vector<std::string>& outputs,
                  const std::vector<std::string>& inputs, const std::vector<std::string>& reserved,
                  const std::string& method) {
  return guarded("prune the module", [&] { return prune_module(module, {outputs, inputs, reserved, method}); });
}

}  // namespace cleave
