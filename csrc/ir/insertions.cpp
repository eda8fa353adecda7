#include "ir/insertions.h"

#include <unordered_set>
#include <utility>
#include <vector>

namespace cleave {

jit::Node* Insertions::before(jit::Node* place) {
  constexpr int kMostThatFitAGap = 3;
  auto& [requests, holder] = places_[place];
  if (++requests <= kMostThatFitAGap) {
    return place;
  }
  if (holder == nullptr) {
    holder = place->owningGraph()->create(prim::If, /*num_outputs=*/0)->insertBefore(place);
    holder->addBlock();
  }
  return holder->blocks()[0]->return_node();
}

void Insertions::finish() {
  std::unordered_set<const jit::Node*> holders;
  std::unordered_set<jit::Block*> blocks;
  for (const auto& [node, place] : std::exchange(places_, {})) {
    if (place.holder != nullptr) {
      holders.insert(place.holder);
      blocks.insert(place.holder->owningBlock());
    }
  }
  const auto nodes_of = [](jit::Block* block) { return std::vector(block->nodes().begin(), block->nodes().end()); };
  // NOLINTNEXTLINE(bugprone-nondeterministic-pointer-iteration-order): no block's order depends on another's.
  for (jit::Block* block : blocks) {
    for (jit::Node* node : nodes_of(block)) {
      if (!holders.contains(node)) {
        node->moveBefore(block->return_node());
        continue;
      }
      for (jit::Node* held : nodes_of(node->blocks()[0])) {
        held->moveBefore(block->return_node());
      }
      node->destroy();
    }
  }
}

}  // namespace cleave
