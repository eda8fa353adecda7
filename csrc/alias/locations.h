#pragma once

#include <vector>

#include "alias/points_to.h"

namespace cleave {

enum class AliasSetId : std::uint32_t {};
enum class LocationId : std::uint32_t {};

/// Divides the memory that a program works on, so that a write can change a value only if they share a location.
///
/// This is finer than an alias set: two tensors that go into one list stay apart, and a write to the list changes
/// neither. A value has at most 64 locations, as an alias set with more tensors than that lets them share.
class Locations {
 public:
  /// `set_of` has each point's alias set. The graph must outlive this.
  Locations(const PointsToGraph& graph, const std::vector<AliasSetId>& set_of);

  [[nodiscard]] std::size_t size() const { return owners_.size(); }

  /// The locations of a value, and of all that it holds.
  [[nodiscard]] std::vector<LocationId> of(const jit::Value* value) const;

  /// The locations that a node changes through an operand that it writes to.
  [[nodiscard]] std::vector<LocationId> written(const Operand& operand) const;

  /// Whether a value may share memory with the module's state, and so show any write of an earlier call.
  [[nodiscard]] bool may_be_state(const jit::Value* value) const;

  /// kState if the module keeps the location, else kArgument if the caller can see it, else kLocal.
  [[nodiscard]] PointsToGraph::Root owner(LocationId location) const { return owners_[location]; }

 private:
  struct Point {
    std::uint64_t roots = 0;  ///< A bit for each location of its alias set's tensors.
    bool may_be_state = false;
    std::size_t alias_set = 0;
    LocationId container = kNone<LocationId>;  ///< Shared by all containers that it may be, hold, or be held by.
  };

  void find_containers();
  void find_roots();
  [[nodiscard]] std::vector<LocationId> of(const Point& point) const;

  const PointsToGraph& graph_;
  std::vector<Point> points_;
  std::vector<std::vector<LocationId>> tensors_;  ///< By alias set and bit.
  IdVector<LocationId, PointsToGraph::Root> owners_;
};

}  // namespace cleave
