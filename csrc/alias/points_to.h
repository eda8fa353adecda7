#pragma once

#include <map>
#include <unordered_map>
#include <vector>

#include "alias/effects.h"

namespace cleave {

/// Where the memory of each value may come from. A point is a value that can be written to, or an attribute that the
/// method assigns to. An edge leads from a point to one that may view it, or hold it, or be it.
///
///   y = relu(x)          x      y ──→ v ──→ xs         `relu` makes new memory, so x has no edge to y. A write to v
///   v = y[0]                          w ────↗          may change y and xs, which share a source with it, but not w.
///   xs = [v, w]
///
/// Edges between containers go both ways, since what is put in through one name comes out through all the others. The
/// caller may pass one object twice, so the arguments have a common source. So do attributes that share a storage.
struct PointsToGraph {
  /// Who can reach a point's memory without going through the graph.
  enum class Root : std::uint8_t {
    kLocal,     ///< Nobody.
    kArgument,  ///< The caller.
    kState,     ///< The module, in later calls too.
    kHost,      ///< Nobody, but it is a scalar that stays on the host.
  };

  struct Edge {
    std::size_t point;
    Operand* operand;       ///< The operator's input through which it comes; null for host work and control flow.
    bool backward = false;  ///< The second edge between two containers.
  };

  struct Point {
    bool is_tensor = false;
    Root root = Root::kLocal;
    jit::Value* value = nullptr;
    std::vector<Edge> from{};
    std::vector<std::size_t> into{};

    [[nodiscard]] bool is_external() const { return root == Root::kArgument || root == Root::kState; }
  };

  /// An attribute or a constant that holds tensors.
  struct Source {
    std::size_t point;
    std::string name;
    c10::IValue value;
    jit::Value* read;  ///< Null for an attribute that the method rebinds.
  };

  using Points = std::vector<std::size_t>;

  std::vector<Point> points;
  std::unordered_map<const jit::Value*, std::size_t> point_of;
  std::vector<Source> sources;
  /// For each node that stores tensors into a container or an attribute, the point of that container or attribute.
  std::unordered_map<const jit::Node*, std::size_t> stores;

  // Each query takes time in proportion to its result. With Write::kContainer, the search passes through no tensor.

  /// A value's point, and all that its memory may come from.
  [[nodiscard]] Points origins_of(const jit::Value* value, Write kind) const;
  /// The given points, and all that their memory may flow into.
  [[nodiscard]] Points reached_from(const Points& origins, Write kind) const;
  /// The points in which a write to a value may show, its own first.
  [[nodiscard]] Points changed_by(const jit::Value* target, Write kind) const {
    return reached_from(origins_of(target, kind), kind);
  }
  [[nodiscard]] bool any_external(const Points& some) const;
};

/// Builds a points-to graph node by node. A node's edges can be removed, so the graph can follow edits of the program.
class PointsToBuilder {
 public:
  /// The edges that one node made, as (from, to).
  using Edges = std::vector<std::pair<std::size_t, std::size_t>>;

  /// Adds a point for each of the program's values. Both arguments must outlive the builder.
  PointsToBuilder(const Program& program, const std::unordered_set<const jit::Value*>& host_scalars);

  void add_argument(jit::Value* argument);
  /// Adds points for a node's results, and for the inputs of its blocks.
  void add_values(jit::Node* node);

  /// Adds a node's alias edges, which keep pointers into `effect`. Returns them, for `remove_edges`.
  Edges add_edges(jit::Node* node, Effect& effect);
  void remove_edges(const Edges& edges);
  /// For a value that is about to be destroyed. Its point stays, as others may share a storage through it.
  void forget(const jit::Value* value);

  [[nodiscard]] const PointsToGraph& graph() const& { return graph_; }
  PointsToGraph graph() && { return std::move(graph_); }

 private:
  std::size_t add_point(PointsToGraph::Point point);
  std::optional<std::size_t> add_value(jit::Value* value);
  void add_source(std::size_t point, const std::string& name, const c10::IValue& value, jit::Value* read);
  void add_edge(std::size_t from, std::size_t to, Operand* operand = nullptr, bool backward = false);
  void connect(std::size_t from, std::size_t to, Operand* operand = nullptr);
  void note_store(const jit::Node* node, const Effect& effect);
  void connect_attribute(jit::Node* node);

  const Program& program_;
  const std::unordered_set<const jit::Value*>& host_scalars_;
  PointsToGraph graph_;
  std::size_t any_tensor_argument_;
  std::size_t any_container_argument_;
  Edges added_;
  std::unordered_map<const void*, std::size_t> memory_points_;
  std::map<std::pair<const void*, std::string>, std::size_t> slots_;
};

}  // namespace cleave
