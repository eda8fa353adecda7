#include "transform/pipeline/execution_plan.h"

#include <torch/csrc/jit/api/function_impl.h>

#include <algorithm>
#include <map>
#include <ranges>
#include <set>

#include "alias/operators.h"
#include "ir/outline.h"
#include "ir/values.h"
#include "support/fail.h"
#include "transform/stream/fetches.h"

namespace cleave {
namespace {

using Nodes = std::vector<jit::Node*>;

class Cutter {
 public:
  Cutter(const jit::Module& split, const Plan& plan, const std::string& method, bool by_rank)
      : plan_(plan),
        by_rank_(by_rank),
        graph_(*jit::toGraphFunction(find_method(split, method).function()).graph()),
        attributes_(find_attributes(graph_, split._ivalue())) {
    for (const Plan::Stage& stage : plan.stages) {
      stages_[stage.name] = &stage;
    }
  }

  ExecutionPlan run() && {
    execution_.segments.emplace_back();
    for (jit::Value* argument : graph_.inputs().slice(1)) {
      execution_.segments[0].outputs.push_back(add_slot({argument}));
    }
    int open_blocks = 0;  // A `with` must open and close in one function.
    for (jit::Node* node : graph_.nodes()) {
      if (is_literal(node) || (node->outputs().size() == 1 && attributes_.contains(node->output())) || is_guard(node)) {
        continue;
      }
      const bool unpacks = pending_.size() == 1 && node->kind() == prim::TupleUnpack &&
                           stage_of(pending_[0]) != nullptr && node->input()->node() == pending_[0];
      const bool calls = !stages_in({node}).empty();
      if (open_blocks == 0 && !unpacks && (calls || pending_calls_)) {
        flush();
      }
      if (node->kind() == prim::Enter) {
        ++open_blocks;
      } else if (node->kind() == prim::Exit) {
        --open_blocks;
      }
      pending_.push_back(node);
      pending_calls_ = pending_calls_ || calls;
    }
    if (pending_calls_) {
      flush();
    }
    add_segment(pending_, {graph_.outputs()[0]});
    drop_unusable_copies();
    return std::move(execution_);
  }

 private:
  [[nodiscard]] bool is_guard(jit::Node* node) const {
    const auto condition = attributes_.find(node->kind() == prim::If ? node->input() : nullptr);
    return condition != attributes_.end() && condition->second.path == kRankShardAttribute;
  }

  [[nodiscard]] const Plan::Stage* stage_of(const jit::Node* node) const {
    const auto found = node->kind() == prim::CallFunction
                           ? stages_.find(node->input(0)->type()->expectRef<c10::FunctionType>().function()->name())
                           : stages_.end();
    return found == stages_.end() ? nullptr : found->second;
  }

  [[nodiscard]] std::vector<const Plan::Stage*> stages_in(const Nodes& nodes) const {
    std::vector<const Plan::Stage*> stages;
    const auto visit = [&](const jit::Node* node) { stages.push_back(stage_of(node)); };
    for (jit::Node* node : nodes) {
      visit(node);
      for (jit::Block* block : node->blocks()) {
        for_each_node(block, visit);
      }
    }
    std::erase(stages, nullptr);
    return stages;
  }

  [[nodiscard]] std::size_t device_of(const Plan::Stage& stage) const {
    return std::ranges::find(plan_.devices, stage.device, &Plan::Device::name) - plan_.devices.begin();
  }

  [[nodiscard]] std::int64_t rank_of(std::size_t device) const { return by_rank_ ? plan_.devices.at(device).rank : 0; }

  std::size_t add_slot(ExecutionPlan::Slot slot) {
    slots_[slot.value] = execution_.slots.size();
    execution_.slots.push_back(std::move(slot));
    return execution_.slots.size() - 1;
  }

  void flush() {
    if (!pending_.empty()) {
      add_segment(pending_, results_of(pending_));
    }
    pending_.clear();
    pending_calls_ = false;
  }

  void add_segment(const Nodes& nodes, const std::vector<jit::Value*>& results) {
    const Outline outline = copy_out(nodes, results);
    jit::Graph& body = *execution_.bodies.emplace_back(inline_stages(*outline.graph));
    std::vector<std::size_t> argument_slots;
    for (std::size_t i = 0; i < outline.arguments.size(); ++i) {
      jit::Value* const argument = outline.arguments[i];
      const std::size_t slot =
          slots_.contains(argument) ? slots_.at(argument) : add_slot({argument, 0, attributes_.at(argument).value});
      slots_[body.inputs()[i]] = slot;
      argument_slots.push_back(slot);
    }
    ExecutionPlan::Segment segment;
    place(nodes, body, segment);
    const bool may_cut = !segment.devices.empty() && has_room_for_pieces(plan_.devices[segment.devices[0]]);
    std::set<std::size_t> awaited;
    const std::vector<Nodes> pieces = pieces_of(body, [&](std::size_t input) {
      return may_cut && note_wait(execution_.slots[slots_.at(body.inputs()[input])], awaited);
    });
    for (const Nodes& piece : pieces | std::views::take(pieces.size() - 1)) {
      const std::vector<jit::Value*> own = results_of(piece);
      add_piece(segment, copy_out(piece, own), own);
    }
    add_piece(segment, copy_out(pieces.back(), body.outputs().vec()), results);
    if (segment.devices.empty() && !by_rank_) {
      keep_inner_calls(*outline.graph, argument_slots, execution_.segments.back());
    }
  }

  /// Gives the segment `with_calls`, unless it has a `with` block, whose settings need the stages inlined.
  void keep_inner_calls(jit::Graph& outline, const std::vector<std::size_t>& argument_slots,
                        ExecutionPlan::Segment& segment) const {
    std::map<jit::Function*, std::size_t> inner_stages;
    for (const jit::Node* node : all_nodes(outline)) {
      if (node->kind() == prim::Enter) {
        return;
      }
      if (const Plan::Stage* stage = stage_of(node)) {
        inner_stages[node->input(0)->type()->expectRef<c10::FunctionType>().function()] = device_of(*stage);
      }
    }
    if (inner_stages.empty() || !std::ranges::is_permutation(argument_slots, segment.inputs)) {
      return;
    }
    segment.with_calls = std::make_shared<jit::Graph>();
    std::map<std::size_t, jit::Value*> inputs;
    for (std::size_t i = 0; i < segment.inputs.size(); ++i) {
      inputs[segment.inputs[i]] = segment.with_calls->addInput()->copyMetadata(segment.graph->inputs()[i]);
    }
    const auto arguments = c10::fmap(argument_slots, [&](std::size_t slot) { return inputs.at(slot); });
    for (jit::Value* result : jit::insertGraph(*segment.with_calls, outline, arguments)) {
      segment.with_calls->registerOutput(result);
    }
    segment.inner_stages = std::move(inner_stages);
  }

  /// Whether the device can spare memory for values that wait between a stage's pieces, which the plan does not count.
  [[nodiscard]] bool has_room_for_pieces(const Plan::Device& device) const {
    const std::int64_t requests = requests_to_fill(plan_, std::ssize(plan_.devices));
    return !device.memory ||
           (*device.memory - device.reserve - device.peak_bytes) / requests >= device.peak_bytes - device.weight_bytes;
  }

  /// Adds the segment that makes `slot`, and its ancestors, to `awaited`. Returns whether that is a new wait.
  bool note_wait(const ExecutionPlan::Slot& slot, std::set<std::size_t>& awaited) const {
    if (slot.fixed || !awaited.insert(slot.maker).second) {
      return false;
    }
    for (std::vector<std::size_t> pending{slot.maker}; !pending.empty();) {
      const ExecutionPlan::Segment& segment = execution_.segments[pending.back()];
      pending.pop_back();
      for (const std::size_t input : segment.inputs) {
        if (awaited.insert(execution_.slots[input].maker).second) {
          pending.push_back(execution_.slots[input].maker);
        }
      }
    }
    return true;
  }

  void add_piece(ExecutionPlan::Segment segment, const Outline& outline, const std::vector<jit::Value*>& results) {
    segment.graph = outline.graph;
    segment.inputs = c10::fmap(outline.arguments, [&](const jit::Value* argument) { return slots_.at(argument); });
    for (jit::Value* result : results) {
      segment.outputs.push_back(add_slot({result, execution_.segments.size()}));
    }
    execution_.segments.push_back(std::move(segment));
  }

  void place(const Nodes& nodes, const jit::Graph& body, ExecutionPlan::Segment& segment) {
    const std::vector<const Plan::Stage*> stages = stages_in(nodes);
    if (stages.empty()) {
      return;
    }
    segment.rank = rank_of(device_of(*stages[0]));
    if (stage_of(nodes[0]) != nullptr) {
      segment.stage = stages[0]->name;
      segment.devices = {device_of(*stages[0])};
      std::ranges::copy_if(stages[0]->logical_device_ids, std::back_inserter(segment.devices), [&](int id) {
        return std::cmp_not_equal(id, segment.devices[0]) && id != stages[0]->logical_device_ids[0] &&
               rank_of(id) == segment.rank;
      });
      return;
    }
    has_inner_stages_ = true;
    const auto is_elsewhere = [&](const Plan::Stage* stage) { return rank_of(device_of(*stage)) != segment.rank; };
    const auto is_of_module = [](const jit::Value* input) { return is_module(input->type()); };
    if (std::ranges::any_of(stages, is_elsewhere) ||
        (segment.rank != 0 && std::ranges::any_of(body.inputs(), is_of_module))) {
      fail(
          "{} is inside a branch, a loop or a with block that needs more than one rank\n  pin that block's operators "
          "to rank 0",
          stages[0]->name);
    }
  }

  /// Stages on one device pass tensors without a transfer, so they keep their replicas only if all have the same ones.
  void drop_unusable_copies() {
    std::map<std::size_t, std::set<std::vector<std::size_t>>> ways;
    for (const ExecutionPlan::Segment& segment : execution_.segments) {
      if (!segment.devices.empty()) {
        ways[segment.devices[0]].insert(segment.devices);
      }
    }
    for (ExecutionPlan::Segment& segment : execution_.segments) {
      if (!segment.devices.empty() && (has_inner_stages_ || ways[segment.devices[0]].size() > 1)) {
        segment.devices.resize(1);
      }
    }
  }

  const Plan& plan_;
  bool by_rank_;
  jit::Graph& graph_;
  Attributes attributes_;
  std::unordered_map<std::string, const Plan::Stage*> stages_;
  std::unordered_map<const jit::Value*, std::size_t> slots_;
  Nodes pending_;
  bool pending_calls_ = false;
  bool has_inner_stages_ = false;
  ExecutionPlan execution_;
};

/// Random operators run on rank 0, so seeding another rank's copy of a generator would have no effect on them.
void refuse_seeding_on_other_ranks(const ExecutionPlan& execution) {
  const auto seeds = [](const jit::Node* node) { return node->kind() == aten::manual_seed; };
  for (const ExecutionPlan::Segment& segment : execution.segments) {
    if (segment.rank != 0 && std::ranges::any_of(all_nodes(*segment.graph), seeds)) {
      fail(
          "{} seeds a generator on rank {}, and ranks hold copies of it\n  pin the operators just before and after "
          "the seeding to rank 0",
          segment.stage.empty() ? "the method" : segment.stage, segment.rank);
    }
  }
}

}  // namespace

bool ExecutionPlan::Segment::only_looks_at(std::size_t input) const {
  static const std::set<std::string_view> kQueries{"aten::size", "aten::dim", "aten::numel", "aten::len",
                                                   "prim::dtype"};
  const jit::Value* value = graph->inputs()[input];
  return is_tensor(value->type()) && std::ranges::all_of(value->uses(), [](const jit::Use& use) {
           return asks_for_device(use.user) || kQueries.contains(use.user->kind().toQualString());
         });
}

std::set<std::size_t> ExecutionPlan::used_devices() const {
  std::set<std::size_t> used;
  for (const Segment& segment : segments) {
    used.insert(segment.devices.begin(), segment.devices.end());
    for (const auto& [stage, device] : segment.inner_stages) {
      used.insert(device);
    }
  }
  return used;
}

std::int64_t ranks_of(const Plan& plan) {
  std::int64_t count = 1;
  for (const Plan::Device& device : plan.devices) {
    count = std::max(count, device.rank + 1);
  }
  return count;
}

// A request that returns to a device queues there again, and the other devices need work meanwhile.
std::int64_t requests_to_fill(const Plan& plan, std::int64_t devices) {
  return std::max(std::clamp<std::int64_t>(devices + std::ssize(plan.stages), 2 * devices, 4 * devices),
                  plan.in_flight);
}

ExecutionPlan make_execution_plan(const jit::Module& split, const Plan& plan, const std::string& method, bool by_rank) {
  ExecutionPlan execution = Cutter(split, plan, method, by_rank).run();
  for (const std::shared_ptr<jit::Graph>& body : execution.bodies) {
    execution.takes_gradients |= std::ranges::any_of(all_nodes(*body), takes_gradient);
  }
  if (execution.takes_gradients && std::ranges::any_of(execution.segments, [](const ExecutionPlan::Segment& segment) {
        return segment.rank != 0;
      })) {
    fail(
        "{} takes gradients, and autograd does not reach from one rank to another\n  split it over the devices of one "
        "process",
        method);
  }
  for (ExecutionPlan::Segment& segment : execution.segments) {
    if (execution.takes_gradients) {  // A stage may change the grad mode for what follows it on the same thread.
      segment.with_calls = nullptr;
      segment.inner_stages.clear();
    }
  }
  refuse_seeding_on_other_ranks(execution);
  order_segments(execution, split);
  return execution;
}

}  // namespace cleave
