#include "kernels/isa/layers.h"

namespace cleave {

extern const layers::LayerRoutines kAvx2Layers = CPU_CAPABILITY::kLayerRoutines;

}  // namespace cleave
