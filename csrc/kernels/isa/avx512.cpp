#include "kernels/isa/norms.h"
#include "kernels/isa/panels.h"

namespace cleave {

extern const layers::LayerRoutines kAvx512Layers;
extern const Machine kAvx512Machine{"avx512", CPU_CAPABILITY::run_patch, CPU_CAPABILITY::measure_rows,
                                    CPU_CAPABILITY::normalise_rows, &kAvx512Layers};

}  // namespace cleave
