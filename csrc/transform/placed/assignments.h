#pragma once

#include <map>
#include <set>

#include "export/schema.h"
#include "transform/split/rewrite.h"

namespace cleave::exported {

/// What a plan and its analysis say about one node of an exported program.
struct Assignment {
  /// Missing for a node that computes on no tensor, or that the plan has merged with an equal one or dropped as dead.
  std::optional<c10::Device> device{};
  std::map<std::string, Access> access{};  ///< By argument. One that is not listed may be a copy.
  std::set<std::string> written_later{};   ///< Arguments whose memory some node writes to, so that a copy goes stale.
  bool writes = false;                     ///< It writes to memory that something else may see.
  bool consumes = false;                   ///< It writes to its first argument, which nothing else sees.
};

/// Finds the task of each node of the JSON, by the line of the listing that the importer gave its IR nodes.
class Assignments {
 public:
  /// `graph` is the outermost one of the program that the analysed module was imported from.
  Assignments(const JsonView& graph, const Analysis& analysis, const Layout& layout, c10::Device caller);

  [[nodiscard]] const Assignment& of(const JsonView& node) const { return by_node_.at(&node.raw()); }

 private:
  std::unordered_map<const Json*, Assignment> by_node_;
};

}  // namespace cleave::exported
