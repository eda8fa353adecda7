#pragma once

#include "plan/modules.h"

/// What a person has changed in a plan, as far as the plan alone tells.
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

/// An entry of `modules` that does not follow from the stages.
struct Move {
  std::string name;
  std::string device;
  std::vector<std::size_t> leaves;
};

/// Widest first, so that a later one should hold over an earlier one. `leaves` are labelled with places in `devices`.
/// Throws, with the nearest names, for an entry that holds none of them.
std::vector<Move> moves_of(const Plan& plan, const std::vector<Leaf>& leaves);

}  // namespace cleave
