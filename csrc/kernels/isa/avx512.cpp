#include "kernels/isa/moments.h"
#include "kernels/isa/tiles.h"

namespace cleave {

extern const Machine kAvx512Machine{"avx512", CPU_CAPABILITY::run_patch, CPU_CAPABILITY::measure_rows};

}  // namespace cleave
