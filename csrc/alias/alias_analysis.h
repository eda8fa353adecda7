#pragma once

#include <memory>
#include <string>
#include <vector>

#include "alias/locations.h"

namespace cleave {

/// Which values of a program may share memory, and which nodes may write to it. Splitting, pruning, fusion and the
/// pipeline all ask this; the dependency index, whose graph changes, asks the same points-to graph directly.
///
/// It answers at three grains:
///
///  - The points-to graph has the direction in which memory flows, so it can tell what one write may change.
///  - An *alias set* is a connected part of that graph. A value is in exactly one, which makes it a cheap key for
///    ordering reads and writes. A list is in the set of every tensor that it holds.
///  - A *location* is one piece of memory. A value may have several. Two tensors in one list have different ones.
///
/// A *position* numbers the tasks in program order, from 1.
///
/// LibTorch's AliasDb puts all arguments, all weights and everything that enters a list into one set. One in-place ReLU
/// before a list append would then count as a write to every weight, and no such model could be cut.
class AliasAnalysis {
 public:
  /// Takes near-linear time. The points-to graph keeps pointers into `effects`, which must outlive it.
  AliasAnalysis(const Program& program, Effects& effects);

  [[nodiscard]] const PointsToGraph& points_to() const { return *graph_; }

  /// Computed on the first call, as only some passes need locations.
  [[nodiscard]] const Locations& locations() const;

  /// Returns kNone for a value that cannot be written to, such as a number.
  [[nodiscard]] AliasSetId alias_set(const jit::Value* value) const;
  [[nodiscard]] AliasSetId alias_set(std::size_t point) const { return set_of_[point]; }

  /// Whether two values may have, or hold, a location in common.
  [[nodiscard]] bool may_alias(const jit::Value* a, const jit::Value* b) const;

  // Each query below is about a whole alias set. `member` is any value or point of that set.

  /// Whether any tensor or container of the set is written to.
  [[nodiscard]] bool has_writers(const auto& member) const { return facts(member).has_writers; }
  /// Whether tensor data in the set is written to. Writes that nothing else can see (`Effect::consumes`) do not count.
  [[nodiscard]] bool has_data_writers(const auto& member) const { return !facts(member).data_writes.empty(); }
  /// Whether a data write may run after `position`. A write in a loop may run after any node of that loop.
  [[nodiscard]] bool is_written_after(const auto& member, std::size_t position) const {
    return facts(member).last_data_write > position;
  }
  /// Whether a data write is at a position from `first` to `last`, inclusive.
  [[nodiscard]] bool is_written_between(const jit::Value* member, std::size_t first, std::size_t last) const;
  /// Whether the set has memory of an argument or of the module, which outlives the call.
  [[nodiscard]] bool is_external(const jit::Value* member) const { return facts(member).is_external; }
  [[nodiscard]] bool is_loop_carried(const jit::Value* member) const { return facts(member).is_loop_carried; }

  /// A line for each alias set that is written to or has several values: "{x, v} external written".
  [[nodiscard]] std::string to_string() const;

 private:
  struct Facts {
    bool is_external = false;
    bool has_writers = false;
    bool is_loop_carried = false;
    std::vector<std::size_t> data_writes{};  ///< Positions, ascending.
    std::size_t last_data_write = 0;
  };

  [[nodiscard]] const Facts& facts(const auto& member) const {
    static const Facts kImmutable;
    const AliasSetId set = alias_set(member);
    return set == kNone<AliasSetId> ? kImmutable : sets_[set];
  }
  void note_writes(const jit::Node* node, const Effects& effects);

  std::unique_ptr<const PointsToGraph> graph_;  // On the heap, as the locations refer to it.
  std::vector<AliasSetId> set_of_;              ///< By point.
  IdVector<AliasSetId, Facts> sets_;
  mutable std::unique_ptr<const Locations> locations_;
};

}  // namespace cleave
