#include "analysis/stand_ins.h"

#include <map>
#include <ranges>

namespace cleave {
namespace {

/// Removing a use of a value takes time linear in all its uses.
constexpr std::size_t kMostUses = 512;

struct Read {
  jit::Node* copy;                ///< In a graph apart.
  jit::Node* stand_in = nullptr;  ///< Null if only other reads use it.
};

std::vector<Read> take_out(jit::Graph& graph, const Attributes& attributes, jit::Graph& apart) {
  std::unordered_map<const jit::Value*, jit::Value*> copies{{graph.inputs()[0], apart.addInput()}};
  std::vector<jit::Node*> originals;
  std::vector<Read> reads;
  for (jit::Node* node : graph.nodes()) {
    if (node->outputs().size() == 1 && attributes.contains(node->output())) {
      originals.push_back(node);
      reads.push_back({apart.appendNode(apart.createClone(node, [&](jit::Value* owner) { return copies.at(owner); }))});
      copies[node->output()] = reads.back().copy->output();
    }
  }
  std::map<std::string, jit::Value*> any_of_type;
  for (std::size_t i = reads.size(); i-- > 0;) {
    if (jit::Value* value = originals[i]->output(); value->hasUses()) {
      jit::Value*& any = any_of_type[value->type()->annotation_str()];
      any = any == nullptr || any->uses().size() == kMostUses ? graph.addInput()->setType(value->type()) : any;
      // A node of this kind aliases its input, and no pass merges or removes it.
      reads[i].stand_in = graph.prependNode(graph.create(c10::prim::profile, {any}));
      value->replaceAllUsesWith(reads[i].stand_in->output()->setType(value->type()));
    }
    originals[i]->destroy();
  }
  return reads;
}

void put_back(jit::Graph& graph, std::vector<Read> reads, jit::Graph& apart) {
  for (Read& read : std::views::reverse(reads)) {
    if (!read.copy->hasUses() && (read.stand_in == nullptr || !read.stand_in->hasUses())) {
      std::exchange(read.copy, nullptr)->destroy();
    }
  }
  std::unordered_map<const jit::Value*, jit::Value*> values{{apart.inputs()[0], graph.inputs()[0]}};
  std::vector<jit::Node*> nodes;
  for (const auto& [copy, stand_in] : reads) {
    if (copy != nullptr) {
      nodes.push_back(graph.createClone(copy, [&](jit::Value* owner) { return values.at(owner); }));
      values[copy->output()] = nodes.back()->output();
      if (stand_in != nullptr) {
        stand_in->replaceAllUsesWith(nodes.back());
      }
    }
    if (stand_in != nullptr) {
      stand_in->destroy();
    }
  }
  for (jit::Node* node : std::views::reverse(nodes)) {
    graph.prependNode(node);
  }
}

}  // namespace

void with_stand_ins(jit::Graph& graph, const Attributes& attributes, const std::function<void()>& passes) {
  if (attributes.empty()) {
    passes();
    return;
  }
  const std::size_t inputs = graph.inputs().size();
  jit::Graph apart;
  std::vector<Read> reads = take_out(graph, attributes, apart);
  // An AliasDb also tracks each class within an input's type, and each module of a trace has one of its own.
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
