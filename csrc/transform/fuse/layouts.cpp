// Decides where images stay channels-last between groups. kernels/layouts.h has the other half.

#include <algorithm>

#include "kernels/group.h"
#include "transform/fuse/fuse.h"

namespace cleave {

void pass_images_on(jit::Graph& graph, const std::function<bool(const jit::Node*, const jit::Node*)>& are_together) {
  std::vector<std::pair<jit::Node*, Recipe>> groups;
  std::unordered_set<const jit::Node*> takers;
  bool has_convolution = false;
  for (auto& [node, recipe] : groups_in(graph)) {
    if (takes_turned_images(recipe)) {
      has_convolution =
          has_convolution || layers::kind_of_layer(recipe.operations.front()) == layers::LayerKind::kConvolution;
      groups.emplace_back(node, std::move(recipe));
      takers.insert(node);
    }
  }
  if (!has_convolution) {
    return;
  }

  for (auto& group : groups) {
    jit::Node* const node = group.first;
    const auto takes_it_turned = [&](const jit::Use& use) {
      const jit::Node* reader = reader_of(use);
      return reader->kind() == aten::size || reader->kind() == aten::dim ||
             (takers.contains(reader) && are_together(node, reader));
    };
    const jit::Node* maker =
        group.second.outputs.size() == 1 ? node : node->output()->uses().at(0).user;  // It unpacks them.
    if (std::ranges::all_of(maker->outputs(), [&](const jit::Value* each) {
          return std::ranges::all_of(each->uses(), takes_it_turned);
        })) {
      set_ending(node, group.second, Recipe::Ending::kPassOn);
    }
  }
}

}  // namespace cleave
