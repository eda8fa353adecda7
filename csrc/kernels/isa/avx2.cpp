#include "kernels/isa/norms.h"
#include "kernels/isa/panels.h"

namespace cleave {

extern const layers::LayerRoutines kAvx2Layers;
extern const Machine kAvx2Machine{"avx2", CPU_CAPABILITY::run_patch, CPU_CAPABILITY::measure_rows,
                                  CPU_CAPABILITY::normalise_rows, &kAvx2Layers};

}  // namespace cleave
