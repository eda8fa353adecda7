#include "alias/ordering.h"

#include <algorithm>
#include <utility>

namespace cleave {

void ModRef::add(const Effect& effect, const AliasAnalysis& aliases) {
  is_barrier |= effect.side_effects || effect.kind == TaskKind::kGlue;
  is_random |= effect.random;
  for (const Operand& operand : effect.operands) {
    if (aliases.has_writers(operand.value())) {
      sets[aliases.alias_set(operand.value())] |= operand.is_written();
      is_barrier |= operand.is_written() && aliases.is_external(operand.value());
    }
  }
}

std::vector<std::size_t> OrderingBuilder::add(std::size_t item, const ModRef& mod_ref,
                                              std::vector<std::size_t> producers) {
  std::vector<std::size_t> after = std::move(producers);
  after.push_back(last_barrier_);
  if (mod_ref.is_barrier) {
    after.insert(after.end(), since_barrier_.begin(), since_barrier_.end());
    since_barrier_.clear();
    last_barrier_ = item;
  } else {
    since_barrier_.push_back(item);
  }
  if (mod_ref.is_random) {
    after.push_back(std::exchange(last_random_, item));
  }
  for (const auto& [set, written] : mod_ref.sets) {
    History& history = histories_[set];
    after.push_back(history.writer);
    if (written) {
      after.insert(after.end(), history.readers.begin(), history.readers.end());
      history = {item, {}};
    } else {
      history.readers.push_back(item);
    }
  }
  std::erase(after, kNoItem);
  std::ranges::sort(after);
  after.erase(std::ranges::unique(after).begin(), after.end());
  return after;
}

}  // namespace cleave
