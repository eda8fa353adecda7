// Lets the groups of a graph with layers share the arena, whose pages stay between calls.

#include <algorithm>

#include "kernels/group.h"
#include "transform/fuse/fuse.h"

namespace cleave {

bool has_layers(jit::Graph& graph) {
  return std::ranges::any_of(groups_in(graph),
                             [](const auto& each) { return layers::match_layer(each.second).has_value(); });
}

void put_results_in_arena(jit::Graph& graph) {
  for (auto& [node, recipe] : groups_in(graph)) {
    if (recipe.ending == Recipe::Ending::kReturn && !layers::match_layer(recipe)) {
      set_ending(node, std::move(recipe), Recipe::Ending::kInArena);
    }
  }
}

}  // namespace cleave
