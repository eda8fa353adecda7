#pragma once

#include <string>
#include <unordered_map>
#include <vector>

#include "alias/effects.h"

namespace cleave {

/// Where the memory of each value may come from. Edges between containers go both ways, since what is put into
/// one name of a container comes out of all the others.
struct PointsToGraph {
  enum class Root : std::uint8_t { kLocal, kArgument, kState, kHost };

  struct Edge {
    std::size_t point;
    Operand* operand;       ///< The operator's input through which it comes; null for host work and control flow.
    bool backward = false;  ///< The second edge between two containers.
  };

  /// A value that can be written to, or an attribute that the method rebinds.
  struct Point {
    bool is_tensor = false;
    Root root = Root::kLocal;
    std::vector<Edge> from{};
  };

  struct Source {
    std::size_t point;
    std::string name;
    c10::IValue value;
    jit::Value* read;  ///< Null for an attribute that the method rebinds.
  };

  std::vector<Point> points;
  std::unordered_map<const jit::Value*, std::size_t> point_of;
  std::vector<Source> sources;  ///< The attributes and constants that hold tensors.
  /// For each node that puts tensors into a container or an attribute, its point.
  std::unordered_map<const jit::Node*, std::size_t> stores;
};

/// The edges point into `effects`.
PointsToGraph trace_flow(const Program& program, Effects& effects);

}  // namespace cleave
