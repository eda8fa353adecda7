#include "transform/split/transfers.h"

#include <algorithm>
#include "alias/operators.h"
#include "ir/builder.h"
#include "ir/insertions.h"
#include "ir/values.h"

namespace cleave {
namespace {

class TransferInserter {
 public:
  TransferInserter(const Analysis& analysis, const MethodAnalysis& method, const Moves& moves, DeviceAnchors& anchors)
      : analysis_(analysis), method_(method), moves_(moves), anchors_(anchors), graph_(*method.program.graph) {
    places_[anchors.caller()] = anchors.caller();
  }

  Trailers run() && {
    visit(graph_.block());
    insertions_.finish();
    bypass_casts_of_none();
    move_results();
    return std::move(trailers_);
  }

 private:
  struct Copy {
    jit::Value* value;
    const jit::Node* made_before;
    const jit::Node* first_user = nullptr;
  };

  void move_results() {
    const jit::WithInsertPoint guard(graph_.return_node());
    if (!method_.program.cache.empty()) {
      graph_.return_node()->replaceInput(0, result_beside_cache(graph_.outputs()[0]->node()));
      return;
    }
    for (std::size_t i = 0; i < graph_.outputs().size(); ++i) {
      move_results_together({graph_.outputs()[i]});
      graph_.return_node()->replaceInput(i, result_on_caller(graph_.outputs()[i]));
    }
  }

  void visit(jit::Block* block) {
    const std::vector<jit::Node*> nodes(block->nodes().begin(), block->nodes().end());
    for (jit::Node* node : nodes) {
      const auto effect = method_.effects.of.find(node);
      if (effect == method_.effects.of.end()) {
        continue;
      }
      if (effect->second.kind == TaskKind::kCompute) {
        place_operator(node, effect->second);
      } else if (effect->second.kind == TaskKind::kRegion) {
        for (jit::Block* inner : node->blocks()) {
          visit(inner);
        }
        follow_branches(node);
      } else if (asks_for_device(node) && !method_.effects.host_tensors.contains(node->input())) {
        // The original had everything on one device, and may compare devices or branch on them.
        node->replaceInput(0, anchors_.caller());
      } else {
        follow_host(node, effect->second);
      }
      protect(node, effect->second);
    }
  }

  /// An attribute that is None is cast only in a branch that never runs. The executor cannot tell that if the condition
  /// comes from another stage, and would then fold the cast into a tensor constant without a value.
  void bypass_casts_of_none() {
    for (jit::Node* node : method_.effects.order) {
      if (node->kind() == prim::unchecked_cast && node->input()->mustBeNone()) {
        node->output()->replaceAllUsesWith(
            graph_.createUninitialized(node->output()->type())->insertBefore(node)->output());
      }
    }
  }

  /// Keeps the executor from dropping a node that it wrongly takes for dead: a draw, which shifts the numbers of all
  /// later ones, or a write that shows only through a container, or through an alias that a loop carries.
  void protect(jit::Node* node, const Effect& effect) const {
    const jit::WithInsertPoint after(node->next());
    if (effect.kind == TaskKind::kCompute) {
      keep_autograd_eager();
    }
    if (effect.draws && !node->outputs().empty()) {
      emit_keep_alive(node->output(0));
    }
    for (const Operand& operand : effect.operands) {
      if (operand.is_written() && !effect.consumes && !method_.effects.is_dormant(node) &&
          !operand.updates_statistics) {
        emit_keep_alive(operand.value());
      }
    }
  }

  /// Emits a harmless side effect, so that the executor cannot merge operators into one differentiable subgraph. That
  /// would hold tensors for longer than the plan says, and compute gradients that nobody asked for.
  void keep_autograd_eager() const {
    if (method_.effects.takes_gradients) {
      jit::Value* mode = graph_.insert(c10::Symbol::aten("is_grad_enabled"), {});
      graph_.insertNode(graph_.create(c10::Symbol::aten("set_grad_enabled"), {mode}, /*num_outputs=*/0));
    }
  }

  void place_operator(jit::Node* node, const Effect& effect) {
    const TaskId task = analysis_.task_of.at(node);
    const bool on_caller = analysis_.graph.tasks[task].on_caller;
    jit::Value* const planned = on_caller ? anchors_.caller() : anchors_.anchor(moves_.labels[task]);
    const jit::WithInsertPoint guard(start_of(node));
    jit::Value* const anchor = anchor_for(effect, planned);
    bool on_anchor = returns_on_its_device(node) && !effect.on_caller;

    for (const std::size_t input : device_inputs(node, effect)) {
      // A random operator keeps its generator, so only an accelerator that tracing baked in is replaced.
      const c10::IValue baked = jit::toIValue(node->input(input)).value_or(c10::IValue());
      if (effect.on_caller || (effect.draws && on_caller && (!baked.isDevice() || baked.toDevice().is_cpu()))) {
        on_anchor = false;
      } else {
        node->replaceInput(input, emit_device_of(anchor));
      }
    }
    for (const Operand& operand : effect.operands) {
      jit::Value* value = operand.value();
      if (operand.access == Access::kHost) {
        operand.holder->replaceInput(operand.offset, emit_move(value, graph_.insertConstant(c10::Device(c10::kCPU))));
      } else if (operand.access == Access::kCopy && place_of(value) != anchor) {
        operand.holder->replaceInput(operand.offset, operand_for(node, value, anchor, planned));
      }
    }
    if (on_anchor && anchor == planned) {
      settle(node, anchor);
    }
    if (method_.effects.may_overlap && !effect.operands.empty() && effect.operands[0].access == Access::kCopy) {
      allow_view(node);
    }
  }

  /// A copy of an expanded tensor has other strides, and so has what is computed from it. They may not allow a `view`
  /// that the original's did, so the tensor is first reshaped. That copies only if it has to.
  void allow_view(jit::Node* node) {
    const bool by_sizes = node->kind() == aten::view && node->input(1)->type()->kind() == c10::TypeKind::ListType;
    if (by_sizes || node->kind() == aten::view_as) {
      const jit::WithInsertPoint guard(node);
      node->replaceInput(0,
                         graph_.insert(by_sizes ? aten::reshape : aten::reshape_as, {node->input(0), node->input(1)}));
    }
  }

  /// The contents of an attribute or a constant.
  [[nodiscard]] std::optional<c10::IValue> fixed_contents(const jit::Value* value) const {
    const auto attribute = method_.program.attributes.find(value);
    return attribute == method_.program.attributes.end() ? jit::toIValue(value)
                                                         : std::optional(attribute->second.value);
  }

  /// Whether a value holds an offloaded weight, or may get one from a container or a branch.
  [[nodiscard]] bool may_be_offloaded(const jit::Value* value) const {
    if (!moves_.is_offloaded || method_.aliases.has_data_writers(value)) {
      return false;
    }
    if (const std::optional<c10::IValue> contents = fixed_contents(value)) {
      return moves_.is_offloaded(*contents);
    }
    const auto maker = method_.effects.of.find(value->node());
    return value->node() != graph_.param_node() && method_.aliases.is_external(value) &&
           (maker == method_.effects.of.end() || maker->second.kind != TaskKind::kCompute);
  }

  [[nodiscard]] bool is_fetched_anew(const jit::Value* value) const {
    return moves_.refetch && fixed_contents(value) && may_be_offloaded(value);
  }

  /// The node before which a value is sent to `user`. For a weight, the plan may name an earlier one.
  jit::Node* point_for(jit::Value* value, jit::Node* user) const {
    const auto fetch = moves_.fetches.find(analysis_.task_of.at(user));
    if (fetch != moves_.fetches.end() && fixed_contents(value) && may_be_offloaded(value)) {
      jit::Node* const start = analysis_.nodes[fetch->second.start];
      if (start != nullptr && start->owningBlock() == user->owningBlock() && start->isBefore(user) &&
          value->node()->isBefore(start) && copy_holds(method_, value, start, user)) {
        return start;
      }
    }
    return is_fetched_anew(value) ? user : transfer_point(method_, value, user);
  }

  jit::Value* move(jit::Value* value, jit::Value* anchor) const {
    if (may_be_offloaded(value)) {
      jit::Value* const device = emit_device_of(anchor);
      return emit_map(value, [&](jit::Value* weight) { return moves_.emit_fetch(weight, device); });
    }
    const bool must_be_fresh = (method_.aliases.is_loop_carried(value) && method_.aliases.has_data_writers(value)) ||
                               !method_.copies.autograd_events.empty();
    jit::Value* moved = (must_be_fresh ? emit_fresh_move : emit_move)(value, emit_device_of(anchor));
    keep_autograd_eager();
    return moved;
  }

  /// The anchor to run beside: `planned`, unless an operand that must not be copied may be on another device.
  jit::Value* anchor_for(const Effect& effect, jit::Value* planned) {
    for (const Operand& operand : effect.operands) {
      if (operand.access == Access::kOriginal && place_of(operand.value()) != planned) {
        return emit_first_tensor({operand.value()}, [&] { return planned; });
      }
    }
    return planned;
  }

  /// Whether `user` is one of the original nodes that are kept beside a run of chunks (see shard/chunks.h), and that
  /// run does not read the value's copy. The plan then frees the copy before the run, so `user` must make its own.
  [[nodiscard]] bool would_prolong_copy(jit::Node* user, const jit::Value* value, const jit::Value* anchor) const {
    const auto copies = copies_.find({value, anchor});
    if (method_.program.unplanned.empty() || copies == copies_.end() || copies->second.empty()) {
      return false;
    }
    for (jit::Block* block = user->owningBlock(); block->owningNode() != nullptr;
         block = block->owningNode()->owningBlock()) {
      if (method_.program.unplanned.contains(block)) {
        jit::Block* const other = block->owningNode()->blocks()[0];
        const auto is_in_run = [&](const jit::Use& use) {
          const jit::Node* const reader = ancestor_in(use.user, block->owningNode()->owningBlock());
          return reader == block->owningNode() ||
                 std::ranges::any_of(other->outputs(), [&](const jit::Value* made) { return made->node() == reader; });
        };
        return std::ranges::none_of(copies->second.back().value->uses(), is_in_run);
      }
    }
    return false;
  }

  /// A value on the device of `anchor`. If only the run shows which that is, it is most likely the planned one, where
  /// the plan has room for just one copy.
  jit::Value* operand_for(jit::Node* user, jit::Value* value, jit::Value* anchor, jit::Value* planned) {
    if (would_prolong_copy(user, value, planned)) {
      return move(value, anchor);
    }
    if (anchor == planned) {
      return copy_for(user, value, planned);
    }
    if (!copies_.contains({value, planned})) {
      return move(value, anchor);
    }
    jit::Value* const moved = emit_move(copy_for(user, value, planned), emit_device_of(anchor));
    keep_autograd_eager();
    return moved;
  }

  jit::Value* copy_for(jit::Node* user, jit::Value* value, jit::Value* anchor) {
    if (!is_one_tensor(value->type())) {
      return move(value, anchor);
    }
    std::vector<Copy>& copies = copies_[{value, anchor}];
    std::erase_if(copies,
                  [&](const Copy& copy) { return ancestor_in(user, copy.made_before->owningBlock()) == nullptr; });
    if (copies.empty() || (copies.back().first_user != user && is_fetched_anew(value)) ||
        !copy_holds(method_, value, copies.back().made_before, user)) {
      if (is_sent_early(value, user)) {
        jit::Node*& last = trailers_.try_emplace(value->node(), value->node()).first->second;
        const jit::WithInsertPoint guard(last->next());
        copies.push_back({move(value, anchor), value->node()});
        last = copies.back().value->node();
      } else {
        jit::Node* point = point_for(value, user);
        const jit::WithInsertPoint guard(insertions_.before(start_of(point)));
        copies.push_back({move(value, anchor), point, user});
      }
    }
    return copies.back().value;
  }

  /// Whether the plan sends a value to `user` as soon as it is made, and that copy is sure to stay up to date.
  [[nodiscard]] bool is_sent_early(const jit::Value* value, const jit::Node* user) const {
    const auto maker = analysis_.task_of.find(value->node());
    if (maker == analysis_.task_of.end() ||
        !moves_.early.contains({maker->second, moves_.labels[analysis_.task_of.at(user)]})) {
      return false;
    }
    const Effect& effect = method_.effects.of.at(value->node());
    return effect.kind == TaskKind::kCompute && is_tensor(value->type()) && method_.copies.autograd_events.empty() &&
           !method_.effects.takes_gradients && !method_.aliases.is_written_after(value, effect.position);
  }

  bool must_go_to_caller(const jit::Value* result) {
    return holds_tensors(result->type()) && place_of(result) != anchors_.caller() &&
           !method_.effects.host_tensors.contains(result);
  }

  /// The result that `tuple` makes, with its cache left where it is, and its other fields on the caller's device.
  jit::Value* result_beside_cache(jit::Node* tuple) {
    std::map<std::size_t, jit::Value*> others;
    for (std::size_t at = 0; at < tuple->inputs().size(); ++at) {
      if (std::ranges::count(method_.program.cache, at, &CacheArgument::field) == 0) {
        others[at] = tuple->input(at);
      }
    }
    move_results_together(c10::fmap(others, [](const auto& entry) { return entry.second; }));
    jit::Node* result = graph_.createClone(tuple, std::identity());
    for (const auto& [at, field] : others) {
      result->replaceInput(at, result_on_caller(field));
    }
    return graph_.insertNode(result)->output();
  }

  /// If results may share memory, moves their fields in one go, for `result_on_caller` to find.
  void move_results_together(std::vector<jit::Value*> pending) {
    std::vector<jit::Value*> fields;
    while (method_.effects.results_share && !pending.empty()) {
      jit::Value* value = pending.back();
      pending.pop_back();
      if (value->node()->kind() == prim::TupleConstruct) {
        pending.insert(pending.end(), value->node()->inputs().begin(), value->node()->inputs().end());
      } else if (must_go_to_caller(value) && results_.emplace(value, nullptr).second) {
        fields.push_back(value);
      }
    }
    if (fields.empty() || (fields.size() == 1 && is_one_tensor(fields[0]->type()))) {
      return;
    }
    jit::Value* packed = emit_move_keeping_views(emit_pack(graph_, fields), emit_device_of(anchors_.caller()));
    const std::vector<jit::Value*> moved = emit_unpack(packed, fields.size());
    for (std::size_t i = 0; i < fields.size(); ++i) {
      results_[fields[i]] = moved[i];
    }
  }

  /// A tuple is moved field by field, so that a tensor that it holds twice is still one tensor.
  jit::Value* result_on_caller(jit::Value* value) {
    if (!must_go_to_caller(value)) {
      return value;
    }
    jit::Value*& moved = results_[value];
    if (moved == nullptr && value->node()->kind() == prim::TupleConstruct) {
      const auto move_field = [&](jit::Value* field) { return result_on_caller(field); };
      moved = graph_.insertNode(graph_.createClone(value->node(), move_field))->output();
    } else if (moved == nullptr) {
      moved = emit_move(value, emit_device_of(anchors_.caller()));
    }
    return moved;
  }

  /// A node that is no tensor operator moves nothing, so its results are on its inputs' device, if those have just one.
  void follow_host(const jit::Node* node, const Effect& effect) {
    std::optional<jit::Value*> common;
    for (const Operand& operand : effect.operands) {
      if (holds_tensors(operand.value()->type())) {
        jit::Value* place = place_of(operand.value());
        common = !common || *common == place ? place : nullptr;
      }
    }
    if (common && *common != nullptr && effect.kind == TaskKind::kHost && node->kind() != prim::CallMethod) {
      settle(node, *common);
    }
  }

  void follow_branches(const jit::Node* node) {
    for (std::size_t i = 0; node->kind() == prim::If && i < node->outputs().size(); ++i) {
      const jit::Value* yes = node->blocks()[0]->outputs()[i];
      const jit::Value* no = node->blocks()[1]->outputs()[i];
      const auto is_empty = [](const jit::Value* value) {
        return value->mustBeNone() || value->node()->kind() == prim::Uninitialized;
      };
      if (is_empty(yes) || is_empty(no) || place_of(yes) == place_of(no)) {
        settle(node->output(i), place_of(is_empty(yes) ? no : yes));
      }
    }
  }

  void settle(const jit::Node* node, jit::Value* anchor) {
    for (const jit::Value* output : node->outputs()) {
      settle(output, anchor);
    }
  }

  /// Records a value's device, except for a container that is written to, which may come to hold tensors from anywhere.
  void settle(const jit::Value* value, jit::Value* anchor) {
    if (holds_tensors(value->type()) && !method_.effects.host_tensors.contains(value) &&
        (is_one_tensor(value->type()) || !method_.aliases.has_writers(value))) {
      places_[value] = anchor;
    }
  }

  /// The anchor of the device that a value's tensors are sure to be on, or null.
  jit::Value* place_of(const jit::Value* value) {
    if (jit::Value* anchor = anchors_.anchor_of(value)) {
      return anchor;
    }
    const auto found = places_.find(value);
    return found == places_.end() ? nullptr : found->second;
  }

  /// The first of a node's argument lists, or else the node.
  jit::Node* start_of(jit::Node* node) {
    jit::Node*& start = starts_[node];
    if (start != nullptr) {
      return start;
    }
    start = node;
    for (const Operand& operand : method_.effects.of.at(node).operands) {
      if (operand.holder->isBefore(start)) {
        start = operand.holder;
      }
    }
    return start;
  }

  const Analysis& analysis_;
  const MethodAnalysis& method_;
  const Moves& moves_;
  DeviceAnchors& anchors_;
  jit::Graph& graph_;
  std::unordered_map<const jit::Value*, jit::Value*> places_;
  std::map<std::pair<const jit::Value*, const jit::Value*>, std::vector<Copy>> copies_;
  std::unordered_map<const jit::Value*, jit::Value*> results_;
  std::unordered_map<const jit::Node*, jit::Node*> starts_;
  Insertions insertions_;
  Trailers trailers_;
};

}  // namespace

Trailers insert_transfers(const Analysis& analysis, const MethodAnalysis& method, const Moves& moves,
                          DeviceAnchors& anchors) {
  return TransferInserter(analysis, method, moves, anchors).run();
}

}  // namespace cleave
