#include <cleave/cleave.h>
#include <cleave/fuse.h>
#include <cleave/prune.h>

#include "support/guard.h"
#include "transform/fuse/fuse.h"
#include "transform/prune/prune.h"

namespace cleave {

jit::Module prune(const jit::Module& module, const std::vector<std::string>& outputs,
                  const std::vector<std::string>& inputs, const std::vector<std::string>& reserved,
                  const std::string& method) {
  return guarded("prune the module", [&] { return prune_module(module, {outputs, inputs, reserved, method}); });
}

jit::Module fuse(const jit::Module& module, const Inputs& example, const FuseOptions& options) {
  return guarded("fuse the module", [&] { return fuse_module(module, example, options); });
}

std::vector<FusedGroup> groups_of(const jit::Module& module) {
  return guarded("read the module's groups", [&] {
    if (std::optional<Plan> plan = plan_of(module)) {
      return std::move(plan->groups);
    }
    return recorded_groups(module);
  });
}

}  // namespace cleave
