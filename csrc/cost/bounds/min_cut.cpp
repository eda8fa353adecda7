#include "cost/bounds/min_cut.h"

#include <algorithm>
#include <cmath>

namespace cleave {

void MinCut::clear() {
  certain_ = 0;
  edges_.clear();
  first_edge_.assign(2, kNoEdge);
}

MinCut::Vertex MinCut::add_vertex() {
  first_edge_.push_back(kNoEdge);
  return static_cast<Vertex>(first_edge_.size() - 1);
}

void MinCut::add_edge(Vertex from, Vertex to, double cost) {
  if (from == kSource && to == kSink) {
    certain_ += cost;
  } else if (from != to && from != kSink && to != kSource && cost > 0) {
    edges_.push_back({to, first_edge_[from], cost});
    first_edge_[from] = static_cast<std::uint32_t>(edges_.size() - 1);
    edges_.push_back({from, first_edge_[to], 0});
    first_edge_[to] = static_cast<std::uint32_t>(edges_.size() - 1);
  }
}

void MinCut::search(std::size_t& steps) {
  reached_by_.assign(first_edge_.size(), kNoEdge);
  reached_by_[kSource] = 0;
  queue_.assign(1, kSource);
  into_sink_.clear();
  for (std::size_t at = 0; at < queue_.size(); ++at) {
    for (std::uint32_t id = first_edge_[queue_[at]]; id != kNoEdge; id = edges_[id].next, ++steps) {
      const Edge& edge = edges_[id];
      if (edge.left > 0 && edge.to == kSink) {
        into_sink_.push_back(id);
      } else if (edge.left > 0 && reached_by_[edge.to] == kNoEdge) {
        reached_by_[edge.to] = id;
        queue_.push_back(edge.to);
      }
    }
  }
}

double MinCut::solve(std::size_t& steps) {
  double flow = certain_;
  for (search(steps); !into_sink_.empty() && std::isfinite(flow); search(steps)) {
    for (const std::uint32_t last : into_sink_) {  // Augment every path that this one search found.
      const auto along = [&](const auto& visit) {
        for (std::uint32_t id = last;; id = reached_by_[edges_[id ^ 1U].to], ++steps) {
          visit(id);
          if (edges_[id ^ 1U].to == kSource) {
            return;
          }
        }
      };
      double amount = edges_[last].left;
      along([&](std::uint32_t id) { amount = std::min(amount, edges_[id].left); });
      flow += amount;
      if (amount > 0 && std::isfinite(amount)) {
        along([&](std::uint32_t id) {
          edges_[id].left -= amount;
          edges_[id ^ 1U].left += amount;
        });
      }
    }
  }
  return flow;
}

}  // namespace cleave
