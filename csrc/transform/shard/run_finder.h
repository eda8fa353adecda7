#pragma once

#include <cleave/plan.h>

#include <map>

#include "frontend/sizing/run.h"
#include "shard/host_code.h"
#include "shard/run.h"
#include "shard/timeline.h"

namespace cleave::shard {

/// Finds the runs around an operator, on the sizes of the example.
class RunFinder {
 public:
  /// A cut of one operator: for each of its tensors, where the cut is, if it has one.
  struct Choice {
    std::vector<std::optional<Cut>> operands;
    std::vector<Cut> results;
  };
  /// One cut, followed through the rules from operator to operator. By item.
  using Spread = std::map<std::size_t, Choice>;

  struct Found {
    std::vector<std::size_t> members;  ///< Items, in order.
    std::vector<std::size_t> later;    ///< The other items among them that must come after them.
    std::vector<std::size_t> item_of_step;
    std::vector<Bytes> result_bytes;  ///< By step.
    Run run;
  };

  RunFinder(const Analysis& analysis, const MethodAnalysis& method, const TaskGraph& sized, const ExampleValues& values,
            const Timeline& timeline, const DeviceSet& devices);

  [[nodiscard]] bool has_rule(std::size_t item) const { return nodes_[item].rule.has_value(); }

  /// Each way to cut an item, spread over the places from `first` to `last`.
  [[nodiscard]] std::vector<Spread> spreads(std::size_t item, std::size_t first, std::size_t last) const;

  /// The largest run around `seed` whose operators are at the places from `first` to `last`. Its host code may reach
  /// up to the place `bound`.
  [[nodiscard]] std::optional<Found> find(const Spread& spread, std::size_t seed, std::size_t first, std::size_t last,
                                          std::size_t bound) const;

  /// A member, as a plan has it.
  [[nodiscard]] Plan::Chunking::Member describe(const Spread& spread, const Found& found, std::size_t item) const;

 private:
  /// A tensor of an operator: one of its operands, or one of its results.
  struct End {
    std::size_t item;
    std::size_t tensor;
  };

  struct Node {
    std::optional<Rule> rule{};
    std::optional<Trace> trace{};
    std::vector<std::optional<End>> sources{};  ///< For each operand, the result of an operator with a rule that it is.
    std::vector<std::vector<End>> readers{};    ///< The other way round.
    std::vector<std::vector<std::size_t>> users{};  ///< For each result, all items that take it.
    std::optional<std::size_t> viewed{};            ///< The operand whose memory the results may have.
    bool is_in_place = false;
    Bytes result_bytes = 0;
    std::vector<std::size_t>
        queried{};  ///< For host code: the items whose shapes it asks for, and those that it needs.
    std::vector<std::size_t> needed{};
  };

  class Selection;

  [[nodiscard]] const Rule& rule_at(std::size_t item) const {
    return *nodes_[item].rule;  // NOLINT(bugprone-unchecked-optional-access): only asked of items that have one.
  }
  void add_operator(std::size_t item, const ExampleValues& values);
  void add_host_code(std::size_t item, const ExampleValues& values);
  [[nodiscard]] Spread spread_from(std::size_t item, Choice choice, std::size_t first, std::size_t last) const;
  [[nodiscard]] Marks marks_of(std::size_t item, const Choice& choice, const std::vector<std::size_t>& members) const;

  const Analysis& analysis_;
  const MethodAnalysis& method_;
  const Timeline& timeline_;
  std::vector<Node> nodes_;
};

}  // namespace cleave::shard
