#include "kernels/machine.h"

#include <ATen/Version.h>

namespace cleave {

extern const Machine kPortableMachine;
#ifdef __x86_64__
extern const Machine kAvx2Machine;
extern const Machine kAvx512Machine;
#endif

std::vector<const Machine*> available_machines() {
  std::vector<const Machine*> machines{&kPortableMachine};
#ifdef __x86_64__
  const std::string widest = at::get_cpu_capability();
  if (widest == "AVX2" || widest == "AVX512") {
    machines.push_back(&kAvx2Machine);
  }
  if (widest == "AVX512") {
    machines.push_back(&kAvx512Machine);
  }
#endif
  return machines;
}

const Machine& best_machine() {
  static const Machine* const best = available_machines().back();
  return *best;
}

}  // namespace cleave
