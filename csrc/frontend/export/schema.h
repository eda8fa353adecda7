#pragma once

#include <torch/csrc/jit/ir/ir.h>

#include <functional>
#include <string>
#include <unordered_map>
#include <vector>

#include "ir/program.h"
#include "support/json.h"

/// Reads the JSON in which torch.export stores a program. torch/_export/serde/schema.py defines it.
namespace cleave::exported {

/// Parses a program. Throws for a schema whose major version is unknown.
Json parse_program(std::string_view text);

/// The one alternative that a union holds: {"as_int": 3} has the tag "as_int" and the value 3.
struct Tagged {
  std::string tag;
  JsonView value;
};

Tagged tagged(const JsonView& json);
[[noreturn]] void refuse_tag(const Tagged& unknown);

std::int64_t read_integer(const JsonView& json);
/// A number, or the text "Infinity", "-Infinity" or "NaN".
double read_real(const JsonView& json);

/// The schema numbers its enums differently from c10.
at::ScalarType read_dtype(const JsonView& json);
std::int64_t number_of(at::ScalarType dtype);
inline constexpr std::int64_t kStridedLayout = 7;
c10::Layout read_layout(const JsonView& json);
c10::MemoryFormat read_memory_format(const JsonView& json);
c10::Device read_device(const JsonView& json);

/// The names of the tensors in an argument, which may be one tensor, a list, or neither.
std::vector<std::string> tensors_in(const JsonView& argument);

/// The graphs among a node's arguments, such as the two branches of a `cond`.
std::vector<JsonView> subgraphs_of(const JsonView& node);

/// Visits each node of a graph in order. A node comes before those of its subgraphs.
void visit_nodes(const JsonView& graph, const std::function<void(const JsonView&)>& visit);

/// The schema of a target such as "torch.ops.aten.add.Tensor". Throws if no such operator is registered.
const c10::FunctionSchema& find_schema(const std::string& target);

/// A text with a line for each node of a program. Each IR node has its line as its source range, so a traceback shows
/// it, and a task of a plan can be traced back to the JSON.
class Listing {
 public:
  explicit Listing(const JsonView& graph);

  [[nodiscard]] jit::SourceRange line_of(const JsonView& node) const;
  /// Whether a range is in a listing, of this program or of another.
  [[nodiscard]] static bool is_line(const jit::SourceRange& range);

 private:
  std::shared_ptr<jit::Source> source_;
  std::unordered_map<const Json*, std::pair<std::size_t, std::size_t>> lines_;
};

}  // namespace cleave::exported
