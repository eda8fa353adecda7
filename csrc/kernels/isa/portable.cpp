#include "kernels/isa/norms.h"
#include "kernels/isa/panels.h"

namespace cleave {

extern const Machine kPortableMachine{"portable", CPU_CAPABILITY::run_patch, CPU_CAPABILITY::measure_rows,
                                      CPU_CAPABILITY::normalise_rows, nullptr};

}  // namespace cleave
