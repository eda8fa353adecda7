#include "kernels/isa/layers.h"

namespace cleave {

extern const layers::LayerRoutines kAvx512Layers = CPU_CAPABILITY::kLayerRoutines;

}  // namespace cleave
