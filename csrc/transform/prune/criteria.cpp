#include "transform/prune/criteria.h"

#include <fmt/ranges.h>
#include <torch/csrc/jit/passes/common_subexpression_elimination.h>

#include <algorithm>

#include "alias/effects.h"
#include "ir/builder.h"
#include "ir/values.h"
#include "support/fail.h"
#include "support/text.h"
#include "transform/prune/containers.h"

namespace cleave {
namespace {

std::optional<std::size_t> field_of(const c10::TupleType& tuple, const std::string& part) {
  const auto count = static_cast<std::int64_t>(tuple.elements().size());
  if (const std::optional<std::int64_t> at = parse_integer(part); at && *at >= -count && *at < count) {
    return (*at + count) % count;
  }
  const std::optional<int> named = tuple.schema() ? tuple.schema()->argumentIndexWithName(part) : std::nullopt;
  return named ? std::optional<std::size_t>(*named) : std::nullopt;
}

jit::Value* emit_part(jit::Value* value, const std::string& part, const Place& place) {
  jit::Graph& graph = *value->owningGraph();
  const c10::TypePtr& type = value->type();
  const std::optional<std::int64_t> number = parse_integer(part);
  const auto tuple = type->cast<c10::TupleType>();
  const auto object = type->cast<c10::ClassType>();
  const bool is_dict = type->kind() == c10::TypeKind::DictType;
  if (const std::optional<std::size_t> field = tuple ? field_of(*tuple, part) : std::nullopt) {
    return graph.insertNode(graph.createTupleUnpack(value))->output(*field);
  }
  if (is_dict && type->containedType(0)->kind() == c10::TypeKind::StringType) {
    return graph.insert(aten::__getitem__, {value, part});
  }
  if (number && (type->kind() == c10::TypeKind::ListType ||
                 (is_dict && type->containedType(0)->kind() == c10::TypeKind::IntType))) {
    return graph.insert(aten::__getitem__, {value, *number});
  }
  if (object && object->hasAttribute(part)) {
    return graph.insertGetAttr(value, part);
  }
  if (is_tensor(type) && place.kind == Place::Kind::kResult && place.parts.size() == 1 &&
      (number == 0 || number == -1)) {
    return value;
  }
  fail("there is no {}: [{}] is no part of a {}\n  positions count from 0, and a dict's parts are its keys", place.name,
       part, type->annotation_str());
}

jit::Value* emit_tuple(jit::Graph& graph, const c10::TypePtr& type, std::vector<jit::Value*>::const_iterator& field) {
  const auto tuple = type->cast<c10::TupleType>();
  if (!tuple) {
    return *field++;
  }
  const auto fields =
      c10::fmap(tuple->elements(), [&](const c10::TypePtr& each) { return emit_tuple(graph, each, field); });
  return graph.insertNode(graph.createTuple(fields, tuple->name() ? tuple : nullptr))->output();
}

jit::Value* emit_tuple(jit::Graph& graph, const c10::TypePtr& type, const std::vector<jit::Value*>& fields) {
  auto first = fields.begin();
  return emit_tuple(graph, type, first);
}

void add_probe(Criterion& criterion, const Place::Site& site, bool is_input) {
  jit::Graph& graph = *site.after->owningGraph();
  const jit::WithInsertPoint point(site.after->next());
  const jit::WithCurrentScope scope(graph, site.scope);
  jit::Value* const whole = emit_pack(graph, site.values);
  const bool reopens = is_input && whole->type()->kind() == c10::TypeKind::TupleType;
  const std::vector<jit::Value*> fields = reopens ? emit_fields(whole) : std::vector<jit::Value*>();
  jit::Value* value = reopens ? emit_tuple(graph, whole->type(), fields) : whole;
  for (const std::string& part : criterion.place.parts) {
    value = emit_part(value, part, criterion.place);
  }
  const std::optional<c10::TypePtr> common =
      criterion.type ? c10::unifyTypes(criterion.type, value->type()) : value->type();
  if (!common || (is_input && criterion.type && *criterion.type != *value->type())) {
    fail("{} is a {} in one call and a {} in another\n  name a node inside it", criterion.place.name,
         criterion.type->annotation_str(), value->type()->annotation_str());
  }
  criterion.type = *common;
  criterion.probes.push_back(
      graph.insertNode(graph.create(prim::Print, is_input ? emit_fields(value) : std::vector{value}, 0)));
  if (is_input) {
    criterion.probes.back()->s_(c10::attr::name, criterion.place.name);
  }
  if (reopens) {  // Those who take the tuple whole must get the new fields too.
    jit::Value* again = emit_tuple(graph, whole->type(), fields);
    whole->replaceAllUsesDominatedByNodeWith(again->node(), again);
  }
}

/// Probes that follow one node come in this order: inputs, so that an output there is the new value, and then outputs
/// from the innermost call outwards, so that each call's nodes stay together.
void add_probes(Criteria& criteria) {
  std::vector<std::pair<Criterion*, const Place::Site*>> outputs;
  for (Criterion& criterion : criteria.outputs) {
    for (const Place::Site& site : criterion.place.sites) {
      outputs.emplace_back(&criterion, &site);
    }
  }
  std::ranges::stable_sort(outputs, {}, [](const auto& each) { return each.second->scope->getDepth(); });
  for (const auto& [criterion, site] : outputs) {
    add_probe(*criterion, *site, /*is_input=*/false);
  }
  for (Criterion& criterion : criteria.inputs) {
    if (criterion.place.repeats || criterion.place.kind == Place::Kind::kResult) {
      fail("{} cannot be an input: {}\n  name a value that the model makes once, such as the result of a whole loop",
           criterion.place.name,
           criterion.place.repeats ? "control flow decides how often it is made" : "it is the result");
    }
    if (criterion.is_argument()) {
      continue;
    }
    for (const Place::Site& site : criterion.place.sites) {
      add_probe(criterion, site, /*is_input=*/true);
    }
  }
}

void refuse_misses(const std::vector<Criterion>& criteria, const Misses& misses) {
  for (const Criterion& criterion : criteria) {
    if (criterion.place.parts.empty()) {
      continue;
    }
    for (const jit::Node* probe : criterion.probes) {
      const auto miss = probe->inputs().empty() ? misses.end() : misses.find(probe->input(0)->node());
      if (miss != misses.end()) {
        fail("there is no {}\n  the parts there are: {}", criterion.place.name, fmt::join(miss->second, ", "));
      }
    }
  }
}

/// Whether a node works in place on its first input, and returns it.
bool returns_its_input(const jit::Node* node) {
  const c10::FunctionSchema* schema = node->maybeSchema();
  return schema != nullptr && node->kind().is_aten() && node->outputs().size() == 1 && !node->inputs().empty() &&
         is_tensor(node->input(0)->type()) && is_tensor(node->output()->type()) && !schema->arguments().empty() &&
         schema->is_mutable({c10::SchemaArgType::input, 0}) && schema->returns()[0].alias_info() != nullptr;
}

/// `value`, and its other names through in-place operators that return their input, up to `probe`.
std::vector<jit::Value*> same_tensor(jit::Value* value, const jit::Node* probe) {
  while (returns_its_input(value->node())) {
    value = value->node()->input(0);
  }
  std::vector<jit::Value*> values{value};
  for (std::size_t next = 0; next < values.size(); ++next) {
    for (const jit::Use& use : values[next]->uses()) {
      if (use.offset == 0 && returns_its_input(use.user) && use.user->isBefore(probe)) {
        values.push_back(use.user->output());
      }
    }
  }
  return values;
}

/// The node after which to cut `value`: its maker, so earlier uses are cut too, or `probe` if a write lies between.
jit::Node* earliest_cut(jit::Value* value, jit::Node* probe) {
  jit::Node* maker = value->node();
  if (maker->owningBlock() != probe->owningBlock() || maker->kind() == prim::Param || maker->kind() == prim::GetAttr) {
    return probe;
  }
  bool writes = false;
  const auto note = [&](jit::Node* node) {
    writes = writes || std::ranges::any_of(operands_of(node, {}), &Operand::is_written);
  };
  for (jit::Node* node = maker->next(); node != probe && !writes; node = node->next()) {
    note(node);
    for (jit::Block* block : node->blocks()) {
      for_each_node(block, note);
    }
  }
  return writes ? probe : maker;
}

std::vector<jit::Value*> cut(jit::Node* probe) {
  const std::vector<jit::Value*> fields = probe->inputs().vec();
  const std::vector<jit::Node*> places =
      c10::fmap(fields, [&](jit::Value* field) { return earliest_cut(field, probe); });
  std::vector<jit::Value*> stand_ins(fields.size(), nullptr);
  for (std::size_t i = 0; i < fields.size(); ++i) {
    if (!is_literal(fields[i]->node())) {
      jit::Node* stand_in = probe->owningGraph()->create(prim::Placeholder)->insertAfter(places[i]);
      stand_ins[i] = stand_in->output()->setType(fields[i]->type());
      for (jit::Value* same : same_tensor(fields[i], probe)) {
        same->replaceAllUsesDominatedByNodeWith(stand_in, stand_ins[i]);
      }
    }
  }
  for (std::size_t i = 0; i < fields.size(); ++i) {
    probe->replaceInput(i, fields[i]);
  }
  return stand_ins;
}

}  // namespace

std::vector<jit::Value*> emit_fields(jit::Value* value) {
  if (value->type()->kind() != c10::TypeKind::TupleType) {
    return {value};
  }
  std::vector<jit::Value*> fields;
  for (jit::Value* field :
       value->owningGraph()->insertNode(value->owningGraph()->createTupleUnpack(value))->outputs()) {
    std::ranges::copy(emit_fields(field), std::back_inserter(fields));
  }
  return fields;
}

Criteria mark_criteria(const std::shared_ptr<jit::Graph>& graph, const std::vector<Place>& outputs,
                       const std::vector<Place>& inputs) {
  const bool names_a_node = std::ranges::count(inputs, Place::Kind::kNode, &Place::kind) > 0;
  const auto to_criterion = [](const Place& place) { return Criterion{place}; };
  Criteria criteria{c10::fmap(outputs, to_criterion), c10::fmap(inputs, to_criterion)};
  graph->eraseOutput(0);
  add_probes(criteria);
  const Misses misses = see_through_containers(*graph);
  refuse_misses(criteria.outputs, misses);
  refuse_misses(criteria.inputs, misses);
  if (names_a_node) {  // A node's name also stands for its repeats, as it does in a plan.
    jit::EliminateCommonSubexpression(graph);
  }
  for (Criterion& criterion : criteria.inputs) {
    criterion.stand_ins = c10::fmap(criterion.probes, cut);
  }
  return criteria;
}

}  // namespace cleave
