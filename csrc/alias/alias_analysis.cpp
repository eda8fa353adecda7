#include "alias/alias_analysis.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "support/disjoint_sets.h"

namespace cleave {

AliasAnalysis::AliasAnalysis(const Program& program, Effects& effects) {
  PointsToBuilder builder(program, effects.host_scalars);
  for (jit::Node* node : effects.order) {
    builder.add_edges(node, effects.of.at(node));
  }
  graph_ = std::make_unique<PointsToGraph>(std::move(builder).graph());

  DisjointSets connected(graph_->points.size());
  for (std::size_t point = 0; point < graph_->points.size(); ++point) {
    for (const std::size_t other : graph_->points[point].into) {
      connected.join(point, other);
    }
  }
  for (std::size_t point = 0; point < graph_->points.size(); ++point) {
    const std::size_t first = connected.find(point);
    set_of_.push_back(first == point ? sets_.add({}) : set_of_[first]);
    sets_[set_of_.back()].is_external |= graph_->points[point].is_external();
  }
  for (const jit::Node* node : effects.order) {
    note_writes(node, effects);
  }
}

void AliasAnalysis::note_writes(const jit::Node* node, const Effects& effects) {
  for (const jit::Value* output : node->outputs()) {
    if (node->kind() == prim::Loop && alias_set(output) != kNone<AliasSetId>) {
      sets_[alias_set(output)].is_loop_carried = true;
    }
  }
  const Effect& effect = effects.of.at(node);
  const jit::Node* loop = outermost_loop(node);
  const std::size_t repeats_until = loop == nullptr ? effect.position : effects.of.at(loop).end + 1;
  for (const Operand& operand : effect.operands) {
    if (!operand.is_written()) {
      continue;
    }
    Facts& set = sets_[alias_set(operand.value())];
    set.has_writers = true;
    if (operand.write == Write::kData && !effect.consumes) {
      set.data_writes.push_back(effect.position);
      set.last_data_write = std::max(set.last_data_write, repeats_until);
    }
  }
}

const Locations& AliasAnalysis::locations() const {
  if (!locations_) {
    locations_ = std::make_unique<Locations>(*graph_, set_of_);
  }
  return *locations_;
}

AliasSetId AliasAnalysis::alias_set(const jit::Value* value) const {
  const auto found = graph_->point_of.find(value);
  return found == graph_->point_of.end() ? kNone<AliasSetId> : set_of_[found->second];
}

bool AliasAnalysis::may_alias(const jit::Value* a, const jit::Value* b) const {
  const std::vector<LocationId> first = locations().of(a);
  return std::ranges::find_first_of(first, locations().of(b)) != first.end();
}

bool AliasAnalysis::is_written_between(const jit::Value* member, std::size_t first, std::size_t last) const {
  const std::vector<std::size_t>& writes = facts(member).data_writes;
  const auto next = std::ranges::lower_bound(writes, first);
  return next != writes.end() && *next <= last;
}

std::string AliasAnalysis::to_string() const {
  IdVector<AliasSetId, std::vector<std::string>> names(sets_.size());
  for (std::size_t point = 0; point < set_of_.size(); ++point) {
    if (const jit::Value* value = graph_->points[point].value) {
      names[set_of_[point]].push_back(value->debugName());
    }
  }
  std::string text;
  for (const AliasSetId id : sets_.ids()) {
    if (names[id].size() > 1 || sets_[id].has_writers) {
      text += fmt::format("{{{}}}{}{}\n", fmt::join(names[id], ", "), sets_[id].is_external ? " external" : "",
                          sets_[id].has_writers ? " written" : "");
    }
  }
  return text;
}

}  // namespace cleave
