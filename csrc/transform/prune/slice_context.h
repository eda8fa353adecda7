#pragma once

#include "alias/alias_analysis.h"
#include "alias/dependence_graph.h"
#include "transform/prune/criteria.h"

namespace cleave {

/// A program with its slicing criteria, and the analyses that slicing needs.
struct SliceContext {
  Program program;
  Criteria criteria;
  Effects effects;
  AliasAnalysis aliases;
  DependenceGraph dependences;

  [[nodiscard]] ItemId id(const void* node_or_value) const { return dependences.id_of.at(node_or_value); }
  [[nodiscard]] std::size_t position(const jit::Node* node) const { return effects.of.at(node).position; }

  [[nodiscard]] std::vector<ItemId> probes(const std::vector<Criterion>& of) const {
    std::vector<ItemId> ids;
    for (const Criterion& criterion : of) {
      for (const jit::Node* probe : criterion.probes) {
        ids.push_back(id(probe));
      }
    }
    return ids;
  }
};

}  // namespace cleave
