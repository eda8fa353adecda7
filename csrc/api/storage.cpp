#include "api/guard.h"
#include "api/machine.h"
#include "api/planning.h"
#include "io/module_file.h"
#include "kernels/group.h"
#include "runtime/share.h"

namespace cleave {

jit::Module load(const std::filesystem::path& path, std::optional<c10::Device> map_location) {
  register_fused_operators();
  if (!c10::is_privateuse1_backend_registered() && uses_simulated_devices(path)) {
    load_simulated_devices();
  }
  return read_module(path, map_location);
}

void save(const jit::Module& module, const std::filesystem::path& path) {
  guarded("save " + path.string(), [&] { write_module(module, path); });
}

void save(const jit::Module& module, const std::filesystem::path& path, const Plan& plan) {
  guarded("save " + path.string(), [&] {
    const Plan revised = revise(module, plan);
    const jit::Module split = apply_plan(module, revised, Relocation::kLabel);
    if (ranks_of(revised) == 1 || revised.stages.empty()) {
      write_module(split, path);
      return;
    }
    for_each_share(split, revised, torch_devices_of(revised),
                   [&](std::int64_t rank, const jit::Module& share) { write_module(share, file_of_rank(path, rank)); });
  });
}

}  // namespace cleave
