#include <fmt/format.h>

#include <algorithm>

#include "ir/builder.h"
#include "transform/prune/slice.h"

namespace cleave {
namespace {

/// Copies the kept nodes into a new graph. Destroying the others would be quadratic, as each searches its inputs' uses.
class Extractor {
 public:
  Extractor(const SliceContext& context, const ItemSet& kept)
      : context_(context), kept_(kept), last_write_(context.aliases.locations().size(), 0) {
    for (const LocationId location : last_write_.ids()) {
      for (const jit::Node* writer : context.dependences.writers[location]) {
        if (is_kept(writer)) {
          last_write_[location] = context.position(writer);
        }
      }
    }
  }

  Extract run(const std::vector<Call>& calls) && {
    jit::Graph& source = *context_.program.graph;
    for (jit::Value* argument :
         source.inputs().slice(0, context_.criteria.inputs.empty() ? source.inputs().size() : 1)) {
      copies_[argument] = graph_->addInput()->copyMetadata(argument);
    }
    for (const Criterion& criterion : context_.criteria.inputs) {
      add_input(criterion);
    }
    for (const Criterion& criterion : context_.criteria.outputs) {
      for (const jit::Node* probe : criterion.probes) {
        outputs_[probe] = &criterion;
      }
      if (criterion.place.pick != 0) {
        results_[&criterion] = graph_->insertNode(graph_->createList(criterion.type, {}))->output();
      }
    }
    copy_nodes(source.block());
    graph_->registerOutput(emit_pack(
        *graph_, c10::fmap(context_.criteria.outputs, [&](const Criterion& criterion) { return result(criterion); })));
    Extract extract{graph_};
    for (const Call& call : calls) {
      if (const auto result = copies_.find(call.result); result != copies_.end() && !call.is_partial) {
        extract.results[call.scope.get()] = result->second;
      }
    }
    return extract;
  }

 private:
  [[nodiscard]] bool is_kept(const void* node_or_value) const { return kept_[context_.id(node_or_value)]; }

  /// Whether a kept node may change `value` after `probe`, in this call or the next.
  [[nodiscard]] bool is_overwritten(const jit::Value* value, const jit::Node* probe) const {
    const jit::Node* loop = outermost_loop(probe);
    const std::size_t from = context_.position(loop == nullptr ? probe : loop);
    return std::ranges::any_of(context_.aliases.locations().of(value), [&](LocationId location) {
      return last_write_[location] >
             (context_.aliases.locations().owner(location) == PointsToGraph::Root::kState ? 0 : from);
    });
  }

  void add_input(const Criterion& criterion) {
    if (criterion.is_argument()) {
      jit::Value* argument = criterion.place.sites[0].values[0];
      copies_[argument] = graph_->addInput()->copyMetadata(argument);
      return;
    }
    const std::vector<jit::Value*> fields = emit_fields(graph_->addInput()->setType(criterion.type));
    for (std::size_t site = 0; site < criterion.probes.size(); ++site) {
      for (std::size_t i = 0; i < fields.size(); ++i) {
        if (const jit::Value* stand_in = criterion.stand_ins[site][i]) {
          copies_[stand_in] = is_overwritten(stand_in, criterion.probes[site]) ? emit_copy(fields[i]) : fields[i];
        }
      }
    }
  }

  void copy_nodes(jit::Block* block) {
    for (jit::Node* node : block->nodes()) {
      if (!is_kept(node) || node->kind() == prim::Placeholder) {
        continue;
      }
      const jit::WithCurrentScope scope(*graph_, node->scope());
      if (const auto output = outputs_.find(node); output != outputs_.end()) {
        take(*output->second, as_it_is_now(node->input(), node));
      } else if (!node->blocks().empty()) {
        copy_region(node);
      } else {
        jit::Node* copy =
            graph_->insertNode(graph_->createClone(node, [&](jit::Value* each) { return copies_.at(each); }));
        for (std::size_t i = 0; i < node->outputs().size(); ++i) {
          copies_[node->output(i)] = copy->output(i);
        }
      }
    }
  }

  void copy_region(jit::Node* node) {
    const bool loops = node->kind() == prim::Loop;
    const std::size_t skipped = loops ? 1 : 0;  // A body starts with its counter, and returns its condition first.
    std::vector<std::size_t> results;
    for (std::size_t i = 0; i < node->outputs().size(); ++i) {
      if (is_kept(loops ? node->blocks()[0]->inputs()[i + 1] : node->output(i))) {
        results.push_back(i);
      }
    }
    jit::Node* copy = graph_->insertNode(graph_->create(node->kind(), 0))->setSourceRange(node->sourceRange());
    for (const jit::Value* input : node->inputs().slice(0, skipped + 1)) {
      copy->addInput(copies_.at(input));
    }
    for (jit::Block* block : node->blocks()) {
      jit::Block* inner = copy->addBlock();
      const jit::WithInsertPoint guard(inner);
      if (loops) {
        copies_[block->inputs()[0]] = inner->addInput()->copyMetadata(block->inputs()[0]);
        for (const std::size_t i : results) {
          copy->addInput(copies_.at(node->input(i + 2)));
          copies_[block->inputs()[i + 1]] = inner->addInput()->copyMetadata(block->inputs()[i + 1]);
        }
      }
      copy_nodes(block);
      if (loops) {
        inner->registerOutput(copies_.at(block->outputs()[0]));
      }
      for (const std::size_t i : results) {
        inner->registerOutput(copies_.at(block->outputs()[i + skipped]));
      }
    }
    for (const std::size_t i : results) {
      copies_[node->output(i)] = copy->addOutput()->copyMetadata(node->output(i));
    }
  }

  jit::Value* as_it_is_now(jit::Value* value, const jit::Node* probe) {
    if (!is_overwritten(value, probe)) {
      return copies_.at(value);
    }
    if (value->node()->kind() != prim::TupleConstruct) {
      return emit_copy(copies_.at(value));
    }
    const auto field = [&](jit::Value* each) { return as_it_is_now(each, probe); };
    jit::Node* tuple = graph_->insertNode(graph_->createClone(value->node(), field));
    tuple->setScope(graph_->current_scope());
    return tuple->output();
  }

  /// Records an output's value. Where control flow decides which run is meant, a list collects the candidates.
  void take(const Criterion& criterion, jit::Value* value) {
    if (criterion.place.pick == 0) {
      results_[&criterion] = value;
      return;
    }
    jit::Value* list = results_.at(&criterion);
    if (criterion.place.repeats && criterion.place.pick == -1) {
      graph_->insert(aten::clear, {list});
    }
    graph_->insert(aten::append, {list, value});
    if (criterion.place.pick > 0) {
      jit::Node* past = graph_->insertNode(graph_->create(
          prim::If, {graph_->insert(aten::gt, {graph_->insert(aten::len, {list}), criterion.place.pick})}, 0));
      const jit::WithInsertPoint guard(past->addBlock());
      past->addBlock();
      graph_->insert(aten::pop, {list});
    }
  }

  jit::Value* result(const Criterion& criterion) {
    jit::Value* value = results_.at(&criterion);
    const std::int64_t pick = criterion.place.pick;
    if (pick == 0) {
      return value;
    }
    emit_raise_if(graph_->insert(aten::lt, {graph_->insert(aten::len, {value}), std::abs(pick)}),
                  fmt::format("there is no {} on these inputs: the model took another path", criterion.place.name));
    return graph_->insert(aten::__getitem__, {value, pick > 0 ? pick - 1 : pick});
  }

  const SliceContext& context_;
  const ItemSet& kept_;
  IdVector<LocationId, std::size_t> last_write_;
  std::shared_ptr<jit::Graph> graph_ = std::make_shared<jit::Graph>();
  std::unordered_map<const jit::Value*, jit::Value*> copies_;
  std::unordered_map<const jit::Node*, const Criterion*> outputs_;
  std::unordered_map<const Criterion*, jit::Value*> results_;
};

}  // namespace

Extract extract(const SliceContext& context, const ItemSet& kept, const std::vector<Call>& calls) {
  return Extractor(context, kept).run(calls);
}

}  // namespace cleave
