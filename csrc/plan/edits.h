#pragma once

#include "plan/modules.h"

/// Detects a person's edits to a plan from its checksum, without the model.
namespace cleave {

/// Derives `modules` from the stages, and records the checksum. The last step in making a plan.
void seal(Plan& plan);

struct Edits {
  bool stages = false;
  bool modules = false;
  bool rest = false;  ///< The devices, the examples, or anything else that the figures depend on.
  [[nodiscard]] bool any() const { return stages || modules || rest; }
};

/// Order, spacing and the letter case of devices make no edit. A plan without a checksum counts as edited throughout.
Edits edits_of(const Plan& plan);

/// An entry of `Plan::modules` that disagrees with the stages, with the indices of the leaves that it covers.
struct Move {
  std::string name;
  std::string device;
  std::vector<std::size_t> leaves;
};

/// Returns the moves widest first, so that a later, narrower one overrides. `leaves` are labelled with indices into
/// `plan.devices`. Throws, with the nearest names, for an entry that covers no leaf.
std::vector<Move> moves_of(const Plan& plan, const std::vector<Leaf>& leaves);

}  // namespace cleave
