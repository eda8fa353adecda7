#pragma once

#include "kernels/isa/packing.h"
#include "kernels/isa/products.h"
#include "kernels/isa/rows.h"
#include "kernels/isa/thin_products.h"
#include "kernels/isa/windows.h"
#include "kernels/isa/winograd.h"

namespace cleave::CPU_CAPABILITY {

inline constexpr LayerRoutines kLayerRoutines{
    kPanelWidth,        pack,    copy_rows,        transpose,         multiply,  multiply_unpacked,
    convolve_depthwise, pool,    transform_inputs, transform_outputs, fold_norm, store_rows,
    rms_norm,           softmax, lstm_cell,        gru_cell};

}  // namespace cleave::CPU_CAPABILITY
