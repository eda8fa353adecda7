#pragma once

#include "transform/fuse/members.h"

namespace cleave {

/// Makes members of the layers in a method, each with the longest chain that it can have. `members` has the elementwise
/// and the kept ones. Those that may get a turned image become worth a group, as only a group can take one.
void mark_layers(const Analysis& analysis, const MethodAnalysis& method, const Model& sized, const Permits& permits,
                 Members& members);

/// What a layer needs on the host beyond its original operators.
struct LayerMemory {
  Bytes packed = 0;  ///< From its first call on.
  Bytes copies = 0;  ///< During a call: its input with a border, or in float32.
};

/// `first` is the layer's first operation, and `signature` that operation's.
LayerMemory memory_of_layer(const Recipe::Operation& first, const Signature& signature);

}  // namespace cleave
