#include "shard/chunks.h"

#include <algorithm>
#include <ranges>
#include <set>

#include "ir/values.h"
#include "shard/gather.h"
#include "shard/trips.h"
#include "support/interrupt.h"

namespace cleave::shard {
namespace {

class ChunkEmitter {
 public:
  ChunkEmitter(Editor& editor, const Plan::Chunking& chunking, const Gathered& gathered)
      : editor_(editor),
        chunking_(chunking),
        members_(gathered.members),
        nodes_(gathered.nodes),
        own_(nodes_.begin(), nodes_.end()),
        method_(editor.method_of(nodes_.front())),
        graph_(*method_.program.graph),
        block_(nodes_.front()->owningBlock()) {}

  void run() && {
    const jit::WithInsertPoint point(nodes_.back()->next());
    const jit::WithCurrentScope scope = editor_.emit_for(nodes_.back());
    find_leaving();
    jit::Node* const cut =
        emit_if(emit_condition(graph_, has_ranks()), [&] { return emit_pieces(); }, [&] { return not_cut(); });
    jit::Value* const is_cut = emit_condition(graph_, Size::of(cut->outputs().back()));
    jit::Node* const either =
        emit_if(is_cut, [&] { return cut->outputs().slice(0, leaving_.size()).vec(); }, [&] { return leaving_; });
    keep_originals(either);
    method_.program.may_have_other_strides = true;
  }

 private:
  [[nodiscard]] bool is_own(jit::Node* user) const { return own_.contains(ancestor_in(user, block_)); }

  /// A tracer's size is a tensor that stays on the host, which it would not if it came out of a branch.
  [[nodiscard]] bool is_made_again(const jit::Value* value) const {
    return own_.contains(value->node()) && method_.effects.host_scalars.contains(value);
  }

  /// Gives the nodes after the run their own copies of such sizes, and finds the values that they still need.
  void find_leaving() {
    for (jit::Node* node : std::views::reverse(nodes_)) {
      for (jit::Value* value : node->outputs()) {
        if (std::ranges::all_of(real_uses(value), [&](const jit::Use& use) { return is_own(use.user); })) {
          continue;
        }
        if (!is_made_again(value)) {
          leaving_.insert(leaving_.begin(), value);
          continue;
        }
        jit::Node* const again = graph_.insertNode(graph_.createClone(node, std::identity()));
        graph_.setInsertPoint(again);
        replace_outside(value, again->output());
      }
    }
  }

  void replace_outside(jit::Value* value, jit::Value* substitute) const {
    for (const jit::Use& use : jit::use_list(value->uses())) {
      jit::Node* const user = is_argument_list(use.user) ? use.user->output()->uses()[0].user : use.user;
      if (!is_own(user)) {
        use.user->replaceInput(use.offset, substitute);
      }
    }
  }

  /// The condition that the tensors from outside the run have the ranks of the example's, and are not sparse.
  Size has_ranks() {
    Size all = 1;
    for (const Member& member : members_) {
      const std::vector<Marks::Mark> marks = member.marks.value_or(Marks()).operands;
      const std::vector<Slot> slots = tensor_slots(member.node);
      for (std::size_t at = 0; at < std::min(slots.size(), marks.size()); ++at) {
        jit::Value* const value = slots[at].value(member.node);
        const auto rank = static_cast<std::int64_t>(marks[at].rank);
        if (const std::optional<c10::IValue> fixed = fixed_contents(method_.program, value)) {
          shapes_[value] = shape_of(fixed->toTensor().sizes());
        } else if (is_made_again(value)) {
          shapes_[value] = {};
        } else if (!own_.contains(value->node()) && ranks_.try_emplace(value, rank).second) {
          all = all * equal(Size::of(emit_node(graph_, aten::dim, {value}, c10::IntType::get())), rank);
          const Size layout = Size::of(emit_node(graph_, prim::layout, {value}, c10::IntType::get()));
          all = all * equal(layout, static_cast<std::int64_t>(c10::kStrided));
        }
      }
    }
    return all;
  }

  std::optional<Shape> shape_of_value(jit::Value* value) {
    if (const auto rank = ranks_.find(value); rank != ranks_.end() && !shapes_.contains(value)) {
      Shape& shape = shapes_[value];
      for (std::int64_t dim = 0; dim < rank->second; ++dim) {
        shape.push_back(
            Size::of(emit_node(graph_, aten::size, {value, graph_.insertConstant(dim)}, c10::IntType::get())));
      }
    }
    const auto found = shapes_.find(value);
    return found == shapes_.end() ? std::nullopt : std::optional(found->second);
  }

  void add_operator(const Member& member, const Marks& marks) {
    const Facts facts{[&](jit::Value* value) { return shape_of_value(value); },
                      [&](jit::Value* value) { return Size::of(substitutes_(value)); }};
    std::optional<Rule> rule = rule_of(member.node, facts);
    if (!rule || !run_.add(member.node, *std::move(rule), marks)) {
      refuse_chunk(editor_.name_of(member.node), "no rule cuts it by these dims");
    }
    for (const Rule::Result& result : run_.steps.back().rule.results) {
      shapes_[result.value] = result.shape;
      made_.insert(result.value);
    }
  }

  /// Throws if host code takes a result of the run for more than its shape.
  void check_reads(jit::Node* node) const {
    for (const jit::Node* inner : nodes_in(node)) {
      if (!asks_for_shape(inner) &&
          std::ranges::any_of(inner->inputs(), [&](const jit::Value* input) { return made_.contains(input); })) {
        refuse_chunk(editor_.name_of(ancestor_in(node, block_)), "it needs a whole tensor of its run");
      }
    }
  }

  [[nodiscard]] std::vector<jit::Value*> not_cut() const {
    std::vector<jit::Value*> values =
        c10::fmap(leaving_, [&](jit::Value* each) { return emit_unset(graph_, each->type()); });
    values.push_back(graph_.insertConstant(0));
    return values;
  }

  /// Puts all further code into a branch for the conditions so far. The original may never run it for other calls.
  void go_on_if_all_holds() {
    const auto later = [] { return std::vector<jit::Value*>(); };
    open_branches_.push_back(
        emit_if(emit_condition(graph_, std::exchange(run_.holds, 1)), later, [&] { return not_cut(); }));
    graph_.setInsertPoint(open_branches_.back()->blocks()[0]);
  }

  void add_host_code(const Trace::Line& line) {
    jit::Node* const node = line.node;
    if (line.kind == Trace::Line::Kind::kEnter) {
      const Size condition = Size::of(substitutes_(node->input()));
      run_.holds = run_.holds * (line.is_taken ? condition : 1 - condition);
      return;
    }
    if (is_argument_list(node)) {
      return;
    }
    jit::Node* const returned =
        line.kind == Trace::Line::Kind::kLeave ? node->blocks()[line.is_taken ? 0 : 1]->return_node() : nullptr;
    const std::vector<jit::Value*> results =
        returned == nullptr ? emit_copy_of(node) : c10::fmap(returned->inputs(), std::cref(substitutes_));
    for (std::size_t at = 0; at < results.size(); ++at) {
      substitutes_.set(node->output(at), results[at]);
    }
    check_reads(returned == nullptr ? node : returned);
  }

  /// Copies host code, with answers in the place of its questions about shapes. Returns its results.
  std::vector<jit::Value*> emit_copy_of(jit::Node* node) {
    if (asks_for_shape(node) && shape_of_value(node->input(0))) {
      return {emit_answer(node, shapes_.at(node->input(0)))};
    }
    if (may_raise(node) && !run_.holds.is_known()) {
      go_on_if_all_holds();
    }
    const std::vector<jit::Value*> inputs = substitutes_.inputs_of(node);
    jit::Node* const copy = graph_.insertNode(graph_.createClone(node, std::cref(substitutes_)));
    for (std::size_t at = 0; at < inputs.size(); ++at) {
      copy->replaceInput(at, inputs[at]);
    }
    for (jit::Node* inner : nodes_in(copy)) {
      if (asks_for_shape(inner) && made_.contains(inner->input(0))) {
        const jit::WithInsertPoint point(inner);
        inner->output()->replaceAllUsesWith(emit_answer(inner, shapes_.at(inner->input(0))));
        inner->destroy();
      }
    }
    return copy->outputs().vec();
  }

  /// Returns the values that leave the run, and then whether it was cut.
  std::vector<jit::Value*> emit_pieces() {
    for (const Member& member : members_) {
      check_interrupt();
      const jit::WithCurrentScope scope = editor_.emit_for(member.node);
      if (member.marks) {
        add_operator(member, *member.marks);
      }
      for (const Trace::Line& line : member.trace.lines) {
        add_host_code(line);
      }
    }
    std::vector<jit::Value*> tensors = leaving_;
    std::erase_if(tensors, [&](const jit::Value* value) { return !made_.contains(value); });
    if (!run_.finish(tensors)) {
      refuse_chunk(editor_.name_of(nodes_.back()), "its run has a result that nothing takes");
    }
    const Size is_cut =
        run_.holds * at_least(run_.extent(), chunking_.length == 0 ? chunking_.pieces : chunking_.length + 1);
    trips_ = emit_trips(editor_, run_, chunking_, is_cut, substitutes_);
    for (std::size_t at = 0; at < tensors.size(); ++at) {
      substitutes_.set(tensors[at], trips_.outputs[at]);
    }
    std::vector<jit::Value*> results = c10::fmap(leaving_, std::cref(substitutes_));
    results.push_back(is_cut.emit(graph_));
    for (jit::Node* branch : std::views::reverse(open_branches_)) {
      for (jit::Value* result : std::exchange(results, branch->outputs().vec())) {
        branch->blocks()[0]->registerOutput(result);
      }
    }
    return results;
  }

  /// Moves the original nodes into the second side of `either`, whose results then take the place of theirs.
  void keep_originals(jit::Node* either) {
    jit::Block* const whole = either->blocks()[1];
    for (std::size_t at = 0; at < leaving_.size(); ++at) {
      replace_outside(leaving_[at], either->output(at));
      whole->replaceOutput(at, leaving_[at]);
    }
    for (jit::Node* node : nodes_) {
      node->moveBefore(whole->return_node());
    }
    for (std::size_t at = 0; at < run_.steps.size(); ++at) {
      editor_.name_whole(run_.steps[at].node, trips_.first_pieces[at]);
    }
    method_.program.unplanned.insert(whole);
  }

  Editor& editor_;
  const Plan::Chunking& chunking_;
  const std::vector<Member>& members_;
  const std::vector<jit::Node*>& nodes_;
  std::set<const jit::Node*> own_;
  MethodAnalysis& method_;
  jit::Graph& graph_;
  jit::Block* block_;
  std::vector<jit::Value*> leaving_;  ///< The values of the run that other nodes use.
  std::unordered_map<const jit::Value*, std::int64_t> ranks_;
  std::unordered_map<const jit::Value*, Shape> shapes_;
  std::unordered_set<const jit::Value*> made_;
  Substitutes substitutes_;
  Run run_;
  std::vector<jit::Node*> open_branches_;
  EmittedTrips trips_;
};

}  // namespace

void apply_chunks(Editor& editor, const std::vector<Plan::Chunking>& chunks) {
  // The analysis describes the graphs only until the first run is emitted.
  std::set<const jit::Node*> taken;
  const std::vector<Gathered> runs = c10::fmap(chunks, [&](const auto& each) { return gather(editor, each, taken); });
  for (std::size_t at = 0; at < chunks.size(); ++at) {
    ChunkEmitter(editor, chunks[at], runs[at]).run();
  }
}

}  // namespace cleave::shard
