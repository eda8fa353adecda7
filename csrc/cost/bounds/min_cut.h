#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>
#include <vector>

namespace cleave {

/// A small flow network that can be filled again and again without allocating.
class MinCut {
 public:
  using Vertex = std::uint32_t;
  static constexpr Vertex kSource = 0;
  static constexpr Vertex kSink = 1;

  /// Leaves only the source and the sink.
  void clear();
  Vertex add_vertex();
  /// A cut pays `cost`, which may be infinite, if `from` is on the source's side and `to` is not.
  void add_edge(Vertex from, Vertex to, double cost);
  /// A cut pays `enters` if a reader is on the source's side and the maker is not, and `leaves` if it is the reverse.
  template <class Vertices>
  void add_tensor(Vertex maker, const Vertices& readers, double enters, double leaves) {
    if (readers.size() == 1) {
      add_edge(readers.front(), maker, enters);
      add_edge(maker, readers.front(), leaves);
      return;
    }
    const Vertex any_inside = add_vertex();
    const Vertex all_inside = add_vertex();
    add_edge(any_inside, maker, enters);
    add_edge(maker, all_inside, leaves);
    for (const Vertex reader : readers) {
      add_edge(reader, any_inside, std::numeric_limits<double>::infinity());
      add_edge(all_inside, reader, std::numeric_limits<double>::infinity());
    }
  }

  /// The least that any cut pays, by shortest augmenting paths. Adds its work to `steps`.
  double solve(std::size_t& steps);
  /// After `solve`: whether a vertex is on the source's side of that cut.
  [[nodiscard]] bool is_with_source(Vertex vertex) const { return reached_by_[vertex] != kNoEdge; }

 private:
  static constexpr std::uint32_t kNoEdge = UINT32_MAX;

  struct Edge {
    Vertex to;
    std::uint32_t next;
    double left;
  };

  void search(std::size_t& steps);

  double certain_ = 0;
  std::vector<Edge> edges_;  ///< Edge `i ^ 1` is the reverse of edge `i`.
  std::vector<std::uint32_t> first_edge_;
  std::vector<std::uint32_t> reached_by_;
  std::vector<Vertex> queue_;
  std::vector<std::uint32_t> into_sink_;
};

}  // namespace cleave
