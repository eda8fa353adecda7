#pragma once

#include <functional>
#include <optional>
#include <string_view>
#include <vector>

#include "shard/size.h"

/// A *rule* says which dimensions of an operator's tensors go together. Those that do share a *factor*, and cutting the
/// operator means cutting all of them alike. For `linear(x, w, b)`:
///
///   x [batch, i]   w [o, i]   b [o]   ->   [batch, o]
///
/// A cut of `batch` leaves `w` and `b` whole, and a cut of `o` leaves `x`. The result lacks `i`, which is summed: its
/// pieces must be added up.
namespace cleave::shard {

/// In place of a factor: the dimension cannot be cut.
inline constexpr int kWhole = -1;

/// Which rows of its input a row of a convolution's result reads, or of a pool's, a pad's or an upsampling's.
struct Window {
  enum class Kind : std::uint8_t {
    kSlides,  ///< Result row r reads `span` rows from r * stride - padding on.
    /// A piece of the input from row r on gives the result from row r * stride on, and result rows [a, b) read no more
    /// than the input's rows from (a - before) / stride to (b + after) / stride.
    kSpreads,
    kResamples,  ///< A result row reads the rows that are at about the same share of the height. The rule picks them.
  };
  Kind kind = Kind::kSlides;
  Size stride = 1;
  Size padding = 0;
  Size span = 1;
  Size before = 0;
  Size after = 0;
  Size holds = 1;  ///< The condition under which all that is so.
};

struct Factor {
  enum class Kind : std::uint8_t {
    kKept,    ///< The results have it too.
    kSummed,  ///< The result is a sum over it.
    kLookup,  ///< Indices choose from it.
  };
  Kind kind = Kind::kKept;
  std::string_view name{};  ///< For the plan, as "head". Most have none.
  bool broadcasts = false;  ///< An operand may have the size 1 for it, and then stays whole.
  bool grouped = false;     ///< Operands may have a multiple of its size, as queries have of the heads of keys.
  bool is_ordered = false;  ///< A piece must be rows that follow each other, as the queries of causal attention.
  std::optional<Window> window{};
};

/// Where a node takes a tensor: as an input, or as an element of an argument list.
struct Slot {
  static constexpr std::size_t kDirect = SIZE_MAX;
  std::size_t input;
  std::size_t element = kDirect;

  [[nodiscard]] jit::Value* value(jit::Node* node) const {
    return element == kDirect ? node->input(input) : node->input(input)->node()->input(element);
  }
};

std::vector<Slot> tensor_slots(jit::Node* node);

/// The node that makes a node's tensors: the `ListUnpack` right after one that makes a list, or else the node itself.
jit::Node* maker_of_results(jit::Node* node);

/// The call of an operator for one piece, before it is emitted. Its tensors are cut already.
struct PieceCall {
  jit::Node* original;
  c10::Symbol kind;
  std::vector<jit::Value*> inputs;
  int factor = kWhole;
  std::size_t rank = 0;  ///< Of the result.
  std::int64_t dim = 0;  ///< The dimension of it that is cut.
  Size first = 0;        ///< Where the piece starts in the whole result.
  Size length = 0;       ///< How long it is there. A window may give more, which is cropped.
  Size padding = 0;      ///< For a window: the padding, and where the piece of the operand starts.
  Size input_first = 0;

  [[nodiscard]] jit::Graph& graph() const { return *original->owningGraph(); }
  jit::Value*& argument(std::string_view name);
  jit::Node* emit() const;  // NOLINT(modernize-use-nodiscard)
};

struct Rule {
  struct Operand {
    Slot slot;
    Shape shape;
    std::vector<int> factors;  ///< For each dimension.
  };
  struct Result {
    jit::Value* value;
    Shape shape;
    std::vector<int> factors;
  };

  std::vector<Factor> factors;
  std::vector<Operand> operands;  ///< One for each of `tensor_slots`.
  std::vector<Result> results;
  /// For an optional tensor, such as a scripted convolution's bias: its input's position, and its factors.
  std::vector<std::pair<std::size_t, std::vector<int>>> optionals{};
  Size applies = 1;  ///< A condition on the other arguments, such as that a norm is not in training mode.
  /// It is a reshape, which has no factors. A cut carries over to the dimension that holds the same elements.
  bool regroups = false;
  /// Changes the arguments that are not tensors, where those name sizes.
  std::function<void(PieceCall&)> adapt{};

  /// Nobody knows the shape of an optional tensor, so a run cannot check that it matches.
  [[nodiscard]] bool has_optional_with(int factor) const;
};

/// What a rule may ask about a node's inputs. Either answer is empty if it is not known.
struct Facts {
  std::function<std::optional<Shape>(jit::Value*)> shape;
  std::function<std::optional<Size>(jit::Value*)> number;
};

/// Nothing if the table has no entry for the operator, or the entry does not cover these arguments.
std::optional<Rule> rule_of(jit::Node* node, const Facts& facts);

/// Whether the table has an entry for the node's operator.
bool has_entry(const jit::Node* node);

}  // namespace cleave::shard
