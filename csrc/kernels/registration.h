#pragma once

namespace cleave {

/// Does nothing, but a call makes a static link keep the registration of `cleave::fused` and `cleave::fused_many`.
void register_fused_operators();

}  // namespace cleave
