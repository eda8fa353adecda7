#pragma once

#include "analysis/needs.h"
#include "transform/prune/marks.h"

namespace cleave {

/// A marked program, and what its nodes need.
struct Study {
  Program program;
  Marks marks;
  Effects effects;
  Locations locations;
  Needs needs;

  [[nodiscard]] NeedId id(const void* node_or_value) const { return needs.id_of.at(node_or_value); }
  [[nodiscard]] std::size_t position(const jit::Node* node) const { return effects.of.at(node).position; }

  [[nodiscard]] std::vector<NeedId> probes(const std::vector<Mark>& of) const {
    std::vector<NeedId> ids;
    for (const Mark& mark : of) {
      for (const jit::Node* probe : mark.probes) {
        ids.push_back(id(probe));
      }
    }
    return ids;
  }
};

}  // namespace cleave
