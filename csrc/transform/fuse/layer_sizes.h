#pragma once

#include "frontend/sizing.h"
#include "kernels/layers/convolution.h"

/// The sizes that a layer has in the example's call.
namespace cleave {

/// A stride or a padding that is an attribute, and so known only in a call, is taken to be 1. That needs the most
/// memory.
std::optional<layers::Convolution> convolution_in(const Recipe::Operation& operation, const Signature& signature);

/// What a layer needs on the host beyond its original operators.
struct LayerMemory {
  Bytes packed = 0;  ///< From its first call on.
  Bytes copies = 0;  ///< During a call: its input with a border, or in float32.
};

/// `first` is the layer's first operation, and `signature` that operation's.
LayerMemory memory_of_layer(const Recipe::Operation& first, const Signature& signature);

}  // namespace cleave
