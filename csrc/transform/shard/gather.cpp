// Checks a plan's run against the graph, and moves its nodes side by side. chunks.cpp then emits it.

#include "shard/gather.h"

#include <algorithm>

#include "ir/values.h"
#include "support/fail.h"

namespace cleave::shard {
namespace {

constexpr std::int64_t kMostUnrolled = 1024;
constexpr std::int64_t kLongestPiece = std::int64_t{1} << 40;

Member member_for(const Editor& editor, const Plan::Chunking::Member& given) {
  jit::Node* const node = editor.node_named(given.node);
  const MethodAnalysis& method = editor.method_of(node);
  if (method.effects.of.at(node).kind == TaskKind::kCompute) {
    Member member{node, Marks::parse(given.dims)};
    if (!member.marks || !may_run_on_pieces(editor.analysis, method, node)) {
      refuse_chunk(given.node, "its dims are misspelled, or it has effects that a piece would not have");
    }
    return member;
  }
  std::size_t next = 0;
  const std::optional<Trace> trace = trace_host_code(method, node, [&](const jit::Value* /*condition*/) {
    return next < given.dims.size() ? std::optional(given.dims[next++] == '1') : std::nullopt;
  });
  if (!trace) {
    refuse_chunk(given.node, "it does more than work out sizes");
  }
  return {node, std::nullopt, *trace};
}

/// Checks that the results that leave a run are new tensors, so that putting them together loses no alias.
void check_memory(const Editor& editor, const std::vector<Member>& members, const std::set<const jit::Node*>& nodes) {
  std::unordered_map<const jit::Value*, const jit::Value*> bases;
  std::set<const jit::Value*> leaving{nullptr};
  for (const Member& member : members) {
    const MethodAnalysis& method = editor.method_of(member.node);
    const jit::Value* const viewed = viewed_operand(method, member.node);
    if (member.marks && method.effects.of.at(member.node).consumes && !bases.contains(viewed)) {
      refuse_chunk(editor.name_of(member.node), "it writes to a tensor from outside its run");
    }
    for (jit::Value* result : member.marks ? maker_of_results(member.node)->outputs() : c10::ArrayRef<jit::Value*>()) {
      bases[result] = viewed == nullptr ? result : bases.contains(viewed) ? bases.at(viewed) : nullptr;
      const bool leaves = std::ranges::any_of(real_uses(result), [&](const jit::Use& use) {
        return !nodes.contains(ancestor_in(use.user, member.node->owningBlock()));
      });
      if (leaves && !leaving.insert(bases[result]).second) {
        refuse_chunk(editor.name_of(member.node), "its result is a view");
      }
    }
  }
}

}  // namespace

Gathered gather(Editor& editor, const Plan::Chunking& chunking, std::set<const jit::Node*>& taken) {
  Gathered run{c10::fmap(chunking.nodes, [&](const auto& each) { return member_for(editor, each); }), {}};
  if (std::ranges::none_of(run.members, [](const Member& each) { return each.marks.has_value(); }) ||
      chunking.pieces < 1 || chunking.length > kLongestPiece ||
      (chunking.length == 0 && chunking.pieces > kMostUnrolled)) {
    refuse_chunk("a run", "it has no operator, or no sensible number of pieces");
  }
  for (const Member& member : run.members) {
    if (member.node->owningBlock() != run.members.front().node->owningBlock() ||
        (!run.nodes.empty() && (member.node == run.nodes.back() || !member.node->isAfter(run.nodes.back())))) {
      refuse_chunk(editor.name_of(member.node), "it is in another branch than its run, or out of order");
    }
    run.nodes.push_back(member.node);
    if (maker_of_results(member.node) != member.node) {
      run.nodes.push_back(maker_of_results(member.node));
    }
  }
  const std::set<const jit::Node*> own(run.nodes.begin(), run.nodes.end());
  check_memory(editor, run.members, own);

  const Analysis& analysis = editor.analysis;
  std::vector<jit::Node*> later;
  std::set<TaskId> inside;
  std::set<TaskId> after;
  jit::Node* const end = run.nodes.back()->next();
  for (jit::Node* node = run.nodes.front(); node != end; node = node->next()) {
    const auto task = analysis.task_of.find(node);
    if (task == analysis.task_of.end()) {
      continue;
    }
    const auto follows = [&](const std::set<TaskId>& tasks) {
      return std::ranges::any_of(analysis.graph.tasks[task->second].after,
                                 [&](TaskId id) { return tasks.contains(id); });
    };
    if (taken.contains(node) || (own.contains(node) && follows(after))) {
      refuse_chunk(editor.name_of(node), "it needs all of its own run's results, or lies in another run");
    }
    if (own.contains(node)) {
      inside.insert(task->second);
    } else if (follows(inside) || follows(after)) {
      after.insert(task->second);
      later.push_back(node);
    }
  }
  for (const std::vector<jit::Node*>* nodes : {&run.nodes, &later}) {
    for (jit::Node* node : *nodes) {
      node->moveBefore(end);
    }
  }
  taken.insert(own.begin(), own.end());
  return run;
}

void refuse_chunk(const std::string& node, std::string_view why) {
  fail("the plan cannot cut {} into chunks: {}\n  plan again, and leave the cuts as they are", node, why);
}

jit::Value* viewed_operand(const MethodAnalysis& method, const jit::Node* node) {
  for (const Operand& operand : method.effects.of.at(node).operands) {
    if (operand.viewed && holds_tensors(operand.value()->type())) {
      return operand.value();
    }
  }
  return nullptr;
}

bool may_run_on_pieces(const Analysis& analysis, const MethodAnalysis& method, jit::Node* node) {
  const Effect& effect = method.effects.of.at(node);
  if (effect.draws || effect.side_effects || effect.follows_base || method.effects.takes_gradients ||
      analysis.graph.tasks[analysis.task_of.at(node)].on_caller) {
    return false;
  }
  return std::ranges::all_of(effect.operands, [&](const Operand& operand) {
    const jit::Value* const value = operand.value();
    if (!operand.is_written_now()) {  // A rule reads a list of sizes where it is built.
      return holds_tensors(value->type()) || !method.aliases.has_writers(value);
    }
    const auto reads_data = [&](const jit::Use& use) { return use.user != node && !asks_for_shape(use.user); };
    return effect.consumes && std::ranges::none_of(value->uses(), reads_data);
  });
}

}  // namespace cleave::shard
