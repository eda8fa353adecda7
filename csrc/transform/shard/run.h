#pragma once

#include <string>
#include <unordered_map>

#include "shard/rule.h"

/// A *run* is a set of operators that go through one dimension together, piece by piece. Each piece is a *trip*.
///
/// A trip works out which rows each operator must make, from the results backwards. Where windows overlap, the rows
/// that the next trip needs again are kept as a *tail*, so nothing is computed twice. For two convolutions of 3 rows:
///
///   trip   second makes   and reads   first makes   tail of the first
///   0      [0, 8)         [0, 9)      [0, 9)        [6, 9)
///   1      [8, 16)        [7, 17)     [9, 17)       [14, 17)
namespace cleave::shard {

/// Which dimension of each of a node's tensors is cut.
struct Marks {
  struct Mark {
    std::size_t rank;
    std::optional<std::size_t> dim;
    std::int64_t inner = 1;  ///< For a tensor that a run starts from: see Cut.
  };
  std::vector<Mark> operands;
  std::vector<Mark> results;

  /// As a plan has them: ".x.,..,.->.x.". An `inner` follows its `x`, as in "x64.".
  [[nodiscard]] std::string text() const;
  static std::optional<Marks> parse(std::string_view text);
};

/// The cut dimension of a tensor, which has `outer * extent * inner` elements. A reshape that merges batch and tokens
/// gives an `outer`, and one that merges heads and their features an `inner`. Rows count along `extent`.
struct Cut {
  std::size_t dim = 0;
  Size outer = 1;
  Size extent = 1;
  Size inner = 1;
};

/// The rows from `first` up to `end`, which are never none. No later trip starts before `next`.
struct Rows {
  Size first = 0;
  Size end = 0;
  Size next = 0;
};

class Run {
 public:
  static constexpr std::size_t kOutside = SIZE_MAX;

  /// A result of a step.
  struct Made {
    std::size_t step = kOutside;
    std::size_t result = 0;
  };

  struct Step {
    struct Input {
      std::size_t operand;
      Cut cut;
      Made source;
    };
    jit::Node* node;
    Rule rule;
    int factor = kWhole;
    std::vector<Input> inputs{};  ///< The operands that are cut.
    std::vector<Cut> results{};
    std::size_t makes = 0;  ///< The rows that it makes and that it reads, as places in `Trip::rows`.
    std::size_t reads = 0;
    bool keeps_tail = false;
    std::vector<std::size_t> demands{};  ///< The rows that its readers want.

    [[nodiscard]] const Window* window() const;
  };

  struct Output {
    Made source;
    std::size_t rows;
  };

  struct Trip {
    struct Detail {
      Size input_first = 0;  ///< For a window: the first row of its operand, and the first that its call gives.
      Size origin = 0;
      Size padding = 0;
      Size buffer_first = 0;  ///< With a tail: the first row that this trip needs, and the first that a later one does.
      Size tail_first = 0;
    };
    std::vector<Rows> rows;
    std::vector<Detail> steps;
  };

  /// Adds the next operator. Returns false if `marks` go against its rule, or against the steps before.
  bool add(jit::Node* node, Rule rule, const Marks& marks);

  /// Names the results that are needed whole. Returns false if some step leads to none of them.
  bool finish(const std::vector<jit::Value*>& outputs);

  /// The extent of the last output, by whose rows the pieces are counted.
  [[nodiscard]] const Size& extent() const;
  [[nodiscard]] bool has_windows() const;

  /// `done(step)` is the row at which a step with a tail stopped in the trip before, or zero.
  [[nodiscard]] Trip trip(const Size& first, const Size& end, const std::function<Size(std::size_t)>& done) const;

  std::vector<Step> steps;
  std::vector<Output> outputs;
  /// The condition on the inputs' sizes under which the pieces give what the whole operators do.
  Size holds = 1;

 private:
  void demand(const Size& condition) { holds = holds * condition; }
  bool add_inputs(Step& step, const Marks& marks, Cut& shared);
  bool add_results(Step& step, const Marks& marks, const Cut& shared);
  Cut cut_within(const Size& size, std::size_t dim, const Size& outer, const Size& extent);
  [[nodiscard]] std::vector<std::size_t> scales() const;

  std::unordered_map<const jit::Value*, Made> made_;
  std::size_t row_count_ = 0;
};

}  // namespace cleave::shard
