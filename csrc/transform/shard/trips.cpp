#include "shard/trips.h"

#include <algorithm>
#include <map>

namespace cleave::shard {
namespace {

/// What one trip hands to the next.
struct Carried {
  struct Tail {
    Size first = 0;
    Size end = 0;
    std::vector<jit::Value*> tensors{};  ///< For each result of the step.
  };
  std::vector<jit::Value*> outputs;
  std::map<std::size_t, Tail> tails;  ///< By step.

  [[nodiscard]] std::vector<jit::Value*> flat(jit::Graph& graph) const {
    std::vector<jit::Value*> values = outputs;
    for (const auto& [step, tail] : tails) {
      values.insert(values.end(), {tail.first.emit(graph), tail.end.emit(graph)});
      values.insert(values.end(), tail.tensors.begin(), tail.tensors.end());
    }
    return values;
  }

  void assign(c10::ArrayRef<jit::Value*> values) {
    const auto* next = values.begin();
    std::ranges::generate(outputs, [&] { return *next++; });
    for (auto& [step, tail] : tails) {
      tail.first = Size::of(*next++);
      tail.end = Size::of(*next++);
      std::ranges::generate(tail.tensors, [&] { return *next++; });
    }
  }
};

/// The strides of a dense tensor of this shape whose dimensions are in the same order in memory as those of `piece`.
Shape emit_strides_like(jit::Value* piece, const Shape& shape) {
  jit::Graph& graph = *piece->owningGraph();
  Shape keys;  // Of two dimensions with the same stride, the one of size 1 is the inner.
  for (std::int64_t dim = 0; dim < std::ssize(shape); ++dim) {
    const auto ask = [&](c10::Symbol kind) {
      return Size::of(emit_node(graph, kind, {piece, graph.insertConstant(dim)}, c10::IntType::get()));
    };
    const Size stride = ask(c10::Symbol::aten("stride"));
    keys.push_back(stride * (ask(aten::size) + 1));
  }
  Shape strides(shape.size(), 1);
  for (std::size_t dim = 0; dim < shape.size(); ++dim) {
    for (std::size_t later = dim + 1; later < shape.size(); ++later) {
      const Size is_outer = at_least(keys[dim], keys[later]);
      strides[dim] = strides[dim] * choose(is_outer, shape[later], 1);
      strides[later] = strides[later] * choose(is_outer, 1, shape[dim]);
    }
  }
  return strides;
}

class TripEmitter {
 public:
  TripEmitter(Editor& editor, const Run& run, const Plan::Chunking& chunking, const Substitutes& substitutes)
      : editor_(editor),
        run_(run),
        chunking_(chunking),
        substitutes_(substitutes),
        program_(editor.method_of(run.steps.front().node).program),
        graph_(*program_.graph) {}

  EmittedTrips loop(const Size& is_cut) && {
    Carried carried = unset();
    jit::Value* const goes_on = graph_.insertConstant(true);
    std::vector<jit::Value*> inputs = carried.flat(graph_);
    inputs.insert(inputs.begin(), {(is_cut * ceil_div(run_.extent(), chunking_.length)).emit(graph_), goes_on});
    jit::Node* const loop = graph_.insertNode(graph_.create(prim::Loop, inputs, 0));
    jit::Block* const body = loop->addBlock();
    body->addInput()->setType(c10::IntType::get());
    for (const jit::Value* input : loop->inputs().slice(2)) {
      body->addInput()->setType(input->type());
      loop->addOutput()->setType(input->type());
    }
    const jit::WithInsertPoint inside(body);
    carried.assign(body->inputs().slice(1));
    const Size first = Size::of(body->inputs()[0]) * chunking_.length;
    emit_trip(first, least(first + chunking_.length, run_.extent()), equal(first, 0), carried);
    body->registerOutput(goes_on);
    for (jit::Value* value : carried.flat(graph_)) {
      body->registerOutput(value);
    }
    return {loop->outputs().slice(0, run_.outputs.size()).vec(), std::move(first_pieces_)};
  }

  EmittedTrips unrolled(const Size& is_cut) && {
    const auto all_trips = [&] {
      Carried carried = unset();
      Size first = 0;
      for (std::int64_t piece = 0; piece < chunking_.pieces; ++piece) {
        const Size end = floor_div(run_.extent() * (piece + 1), chunking_.pieces);
        emit_trip(std::exchange(first, end), end, piece == 0 ? 1 : 0, carried);
      }
      return carried.outputs;
    };
    jit::Node* const branch = emit_if(emit_condition(graph_, is_cut), all_trips, [&] { return unset().outputs; });
    return {branch->outputs().vec(), std::move(first_pieces_)};
  }

 private:
  [[nodiscard]] Carried unset() const {
    const auto tensors = [&](std::size_t count) {
      std::vector<jit::Value*> values(count);
      std::ranges::generate(values, [&] { return emit_unset(graph_, c10::TensorType::get()); });
      return values;
    };
    Carried carried{tensors(run_.outputs.size()), {}};
    for (std::size_t step = 0; step < run_.steps.size(); ++step) {
      if (run_.steps[step].keeps_tail) {
        carried.tails[step].tensors = tensors(run_.steps[step].results.size());
      }
    }
    return carried;
  }

  void emit_trip(const Size& first, const Size& end, const Size& is_first, Carried& carried) {
    trip_ = run_.trip(first, end, [&](std::size_t step) { return carried.tails.at(step).end; });
    pieces_.clear();
    slices_.clear();
    for (std::size_t step = 0; step < run_.steps.size(); ++step) {
      const jit::WithCurrentScope scope = editor_.emit_for(run_.steps[step].node);
      pieces_.push_back(emit_step(step));
      if (run_.steps[step].keeps_tail) {
        add_tail(step, carried.tails.at(step));
      }
      for (std::size_t at = 0; at < run_.outputs.size(); ++at) {
        if (run_.outputs[at].source.step == step) {
          store(run_.outputs[at], is_first, carried.outputs[at]);
        }
      }
    }
  }

  /// The rows from `first` to `end` of a tensor that starts at the row `start`.
  static jit::Value* rows_of(jit::Value* tensor, const Cut& cut, const Size& start, const Size& first,
                             const Size& end) {
    const Size from = (first - start) * cut.inner;
    return emit_slice(tensor, static_cast<std::int64_t>(cut.dim), from, (end - start) * cut.inner);
  }

  /// Some rows of a step's result, which must be among those that it was asked for.
  jit::Value* take(const Run::Made& source, const Size& first, const Size& end) {
    const Run::Step& step = run_.steps[source.step];
    const Rows& made = trip_.rows[step.makes];
    const Size& start = step.keeps_tail ? trip_.steps[source.step].buffer_first : made.first;
    jit::Value* const piece = pieces_[source.step][source.result];
    return start.is_same(first) && made.end.is_same(end)
               ? piece
               : rows_of(piece, step.results[source.result], start, first, end);
  }

  jit::Value* piece_of(std::size_t at, const Run::Step::Input& input) {
    const Run::Step& step = run_.steps[at];
    jit::Value* const whole = step.rule.operands[input.operand].slot.value(step.node);
    jit::Value*& piece = slices_[{whole, input.cut.dim, step.reads}];
    if (piece != nullptr) {
      return piece;
    }
    const Rows& rows = trip_.rows[step.reads];
    const Size& first = step.window() == nullptr ? rows.first : trip_.steps[at].input_first;
    if (input.source.step != Run::kOutside) {
      return piece = take(input.source, first, rows.end);
    }
    piece = rows_of(substitutes_(whole), input.cut, 0, first, rows.end);
    if (chunking_.on_caller && whole->node() == graph_.param_node()) {
      program_.on_caller.insert(piece->node());
    }
    return piece;
  }

  std::vector<jit::Value*> emit_step(std::size_t at) {
    const Run::Step& step = run_.steps[at];
    const Rows& rows = trip_.rows[step.makes];
    const Cut& cut = step.results.front();
    const std::vector<jit::Value*> operands =
        c10::fmap(step.inputs, [&](const auto& input) { return piece_of(at, input); });
    PieceCall call{step.node,
                   step.node->kind(),
                   substitutes_.inputs_of(step.node),
                   step.factor,
                   step.rule.results.front().shape.size(),
                   static_cast<std::int64_t>(cut.dim)};
    for (std::size_t input = 0; input < operands.size(); ++input) {
      const Slot& slot = step.rule.operands[step.inputs[input].operand].slot;
      if (slot.element == Slot::kDirect) {
        call.inputs[slot.input] = operands[input];
      } else {
        call.inputs[slot.input]->node()->replaceInput(slot.element, operands[input]);
      }
    }
    const Window* const window = step.window();
    if (step.rule.adapt) {
      call.first = rows.first * cut.inner;
      call.length = (rows.end - rows.first) * cut.outer * cut.inner;
      call.input_first = trip_.steps[at].input_first;
      call.padding = trip_.steps[at].padding;
      step.rule.adapt(call);
    }
    jit::Node* node = call.emit();
    name(node, at);
    if (const jit::Node* unpack = maker_of_results(step.node); unpack != step.node) {
      node = graph_.insertNode(graph_.createListUnpack(node->output(), unpack->outputs().size()));
    }
    std::vector<jit::Value*> results = node->outputs().slice(0, step.results.size()).vec();
    if (window != nullptr) {
      results.front() = rows_of(results.front(), cut, trip_.steps[at].origin, rows.first, rows.end);
    }
    return results;
  }

  void name(jit::Node* piece, std::size_t step) {
    if (chunking_.length == 0) {
      editor_.name_piece(piece, run_.steps[step].node);
    } else {
      editor_.pass_name_on(piece, run_.steps[step].node);
    }
    if (first_pieces_.size() == step) {
      first_pieces_.push_back(piece);
    }
  }

  /// Puts the old tail in front of a step's new rows, and cuts the next tail from both.
  void add_tail(std::size_t at, Carried::Tail& tail) {
    const Run::Step& step = run_.steps[at];
    const Rows& rows = trip_.rows[step.makes];
    const Run::Trip::Detail& detail = trip_.steps[at];
    jit::Value* const needs_tail = emit_condition(graph_, rows.first - detail.buffer_first);
    for (std::size_t result = 0; result < step.results.size(); ++result) {
      const Cut& cut = step.results[result];
      jit::Value*& piece = pieces_[at][result];
      const auto joined = [&] {
        jit::Value* const old = rows_of(tail.tensors[result], cut, tail.first, detail.buffer_first, rows.first);
        jit::Value* const both = graph_.insertNode(graph_.createList(c10::TensorType::get(), {old, piece}))->output();
        return std::vector{emit_node(graph_, aten::cat,
                                     {both, graph_.insertConstant(static_cast<std::int64_t>(cut.dim))},
                                     c10::TensorType::get())};
      };
      piece = emit_if(needs_tail, joined, [&] { return std::vector{piece}; })->output();
      jit::Value* const next = rows_of(piece, cut, detail.buffer_first, detail.tail_first, rows.end);
      tail.tensors[result] = emit_node(graph_, aten::clone, {next, graph_.insertConstant({})}, c10::TensorType::get());
    }
    tail.first = detail.tail_first;
    tail.end = rows.end;
  }

  /// Copies a piece into the whole result. The first piece shows its dtype and layout, so the first trip allocates it.
  void store(const Run::Output& output, const Size& is_first, jit::Value*& whole) {
    const Run::Step& step = run_.steps[output.source.step];
    const Rule::Result& result = step.rule.results[output.source.result];
    const Cut& cut = step.results[output.source.result];
    const Rows& rows = trip_.rows[output.rows];
    jit::Value* const piece = take(output.source, rows.first, rows.end);
    std::vector<jit::Node*> assembling;
    if (!is_first.is(0)) {
      // Later trips allocate nothing. A branch around this would count as a second result in the plan.
      Shape shape = result.shape;
      shape[cut.dim] = shape[cut.dim] * is_first;
      jit::Value* const strides = emit_list(graph_, emit_strides_like(piece, result.shape));
      jit::Value* const fresh =
          graph_.insert(c10::Symbol::aten("new_empty_strided"), {piece, emit_list(graph_, shape), strides});
      assembling.push_back(fresh->node());
      whole = is_first.is(1) ? fresh
                             : emit_if(
                                   emit_condition(graph_, is_first), [&] { return std::vector{fresh}; },
                                   [&] { return std::vector{whole}; })
                                   ->output();
    }
    jit::Value* const target = rows_of(whole, cut, 0, rows.first, rows.end);
    jit::Value* const copied =
        emit_node(graph_, aten::copy_, {target, piece, graph_.insertConstant(false)}, c10::TensorType::get());
    assembling.insert(assembling.end(), {target->node(), copied->node()});
    if (chunking_.on_caller && is_only_returned(result.value)) {
      program_.on_caller.insert(assembling.begin(), assembling.end());
    }
  }

  Editor& editor_;
  const Run& run_;
  const Plan::Chunking& chunking_;
  const Substitutes& substitutes_;
  Program& program_;
  jit::Graph& graph_;
  std::vector<jit::Node*> first_pieces_;

  // Of the trip that is being emitted.
  Run::Trip trip_;
  std::vector<std::vector<jit::Value*>> pieces_;  ///< By step and result, with the old tail in front.
  std::map<std::tuple<const jit::Value*, std::size_t, std::size_t>, jit::Value*> slices_;  ///< By dimension and rows.
};

}  // namespace

std::vector<jit::Value*> Substitutes::inputs_of(jit::Node* node) const {
  jit::Graph& graph = *node->owningGraph();
  return c10::fmap(node->inputs(), [&](jit::Value* input) {
    return is_argument_list(input->node())
               ? graph.insertNode(graph.createClone(input->node(), std::cref(*this)))->output()
               : (*this)(input);
  });
}

jit::Node* emit_if(jit::Value* condition, const Side& yes, const Side& no) {
  jit::Graph& graph = *condition->owningGraph();
  jit::Node* const branch = graph.insertNode(graph.create(prim::If, {condition}, 0));
  for (const Side* side : {&yes, &no}) {
    jit::Block* const block = branch->addBlock();
    const jit::WithInsertPoint inside(block);
    for (jit::Value* result : (*side)()) {
      block->registerOutput(result);
    }
  }
  for (const jit::Value* result : branch->blocks()[1]->outputs()) {
    branch->addOutput()->setType(result->type());
  }
  return branch;
}

jit::Value* emit_unset(jit::Graph& graph, const c10::TypePtr& type) {
  return graph.insertNode(graph.createUninitialized(type))->output();
}

EmittedTrips emit_trips(Editor& editor, const Run& run, const Plan::Chunking& chunking, const Size& is_cut,
                        const Substitutes& substitutes) {
  TripEmitter emitter(editor, run, chunking, substitutes);
  return chunking.length == 0 ? std::move(emitter).unrolled(is_cut) : std::move(emitter).loop(is_cut);
}

bool is_only_returned(const jit::Value* value) {
  return std::ranges::all_of(value->uses(), [&](const jit::Use& use) {
    const jit::NodeKind kind = use.user->kind();
    const bool packs = kind == prim::TupleConstruct || kind == prim::ListConstruct || kind == prim::DictConstruct;
    return use.user == value->owningGraph()->return_node() || (packs && is_only_returned(use.user->output()));
  });
}

}  // namespace cleave::shard
