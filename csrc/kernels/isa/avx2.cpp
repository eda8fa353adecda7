#include "kernels/isa/moments.h"
#include "kernels/isa/tiles.h"

namespace cleave {

extern const Machine kAvx2Machine{"avx2", CPU_CAPABILITY::run_patch, CPU_CAPABILITY::measure_rows};

}  // namespace cleave
