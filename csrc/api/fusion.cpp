#include <cleave/cleave.h>
#include <cleave/fuse.h>

#include "support/guard.h"
#include "transform/fuse/fused_module.h"

namespace cleave {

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
