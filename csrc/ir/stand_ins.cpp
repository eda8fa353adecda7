#include <map>

#include "ir/insertions.h"
#include "ir/passes.h"

namespace cleave {
namespace {

/// Limits the stand-ins that share one graph input, as removing a use takes time linear in the value's uses.
constexpr std::size_t kMostUses = 512;

/// The node kind of a stand-in. It aliases its input, and inlining has removed all other nodes of this kind.
constexpr c10::Symbol kStandIn = prim::profile;

/// Moves the attribute reads to `apart`, and returns them. Each used one leaves a stand-in that holds its index.
std::vector<jit::Node*> take_out(jit::Graph& graph, const Attributes& attributes, jit::Graph& apart) {
  std::unordered_map<const jit::Value*, jit::Value*> copies{{graph.inputs()[0], apart.addInput()}};
  std::vector<jit::Node*> originals;
  std::vector<jit::Node*> reads;
  for (jit::Node* node : graph.nodes()) {
    if (node->outputs().size() == 1 && attributes.contains(node->output())) {
      originals.push_back(node);
      reads.push_back(apart.appendNode(apart.createClone(node, [&](jit::Value* owner) { return copies.at(owner); })));
      copies[node->output()] = reads.back()->output();
    }
  }
  std::map<std::string, jit::Value*> any_of_type;
  for (std::size_t i = reads.size(); i-- > 0;) {
    if (jit::Value* value = originals[i]->output(); value->hasUses()) {
      jit::Value*& any = any_of_type[value->type()->annotation_str()];
      if (any == nullptr || any->uses().size() == kMostUses) {
        any = graph.addInput()->setType(value->type());
      }
      jit::Node* stand_in = graph.prependNode(graph.create(kStandIn, {any}));
      stand_in->i_(c10::attr::index, static_cast<std::int64_t>(i));
      value->replaceAllUsesWith(stand_in->output()->setType(value->type()));
    }
    originals[i]->destroy();
  }
  return reads;
}

void put_back(jit::Graph& graph, std::vector<jit::Node*> reads, jit::Graph& apart) {
  std::vector<jit::Node*> stand_ins(reads.size());  // Null where the passes have removed the stand-in.
  for (jit::Node* node : graph.nodes()) {
    if (node->kind() == kStandIn) {
      stand_ins[node->i(c10::attr::index)] = node;
    }
  }
  for (std::size_t i = reads.size(); i-- > 0;) {
    if (!reads[i]->hasUses() && stand_ins[i] == nullptr) {
      std::exchange(reads[i], nullptr)->destroy();
    }
  }
  std::unordered_map<const jit::Value*, jit::Value*> values{{apart.inputs()[0], graph.inputs()[0]}};
  std::vector<jit::Node*> nodes;
  for (std::size_t i = 0; i < reads.size(); ++i) {
    if (reads[i] != nullptr) {
      nodes.push_back(graph.createClone(reads[i], [&](jit::Value* owner) { return values.at(owner); }));
      values[reads[i]->output()] = nodes.back()->output();
    }
    if (stand_ins[i] != nullptr) {
      stand_ins[i]->replaceAllUsesWith(nodes.back());
      stand_ins[i]->destroy();
    }
  }
  Insertions insertions;
  jit::Node* const top = graph.nodes().front();
  for (jit::Node* node : nodes) {
    node->insertBefore(insertions.before(top));
  }
  insertions.finish();
}

}  // namespace

void with_stand_ins(jit::Graph& graph, const Attributes& attributes, const std::function<void()>& passes) {
  if (attributes.empty()) {
    passes();
    return;
  }
  const std::size_t inputs = graph.inputs().size();
  jit::Graph apart;
  std::vector<jit::Node*> reads = take_out(graph, attributes, apart);
  // Hide the type of an unused `self`: an AliasDb tracks each class within it, and a trace has one class per module.
  jit::Value* self = graph.inputs()[0];
  const c10::TypePtr type = self->type();
  self->setType(self->hasUses() ? type : c10::NoneType::get());
  passes();
  self->setType(type);
  put_back(graph, std::move(reads), apart);
  while (graph.inputs().size() > inputs) {
    graph.eraseInput(graph.inputs().size() - 1);
  }
}

}  // namespace cleave
