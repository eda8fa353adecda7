#include "export/schema.h"

#include <limits>
#include <map>

#include "support/fail.h"
#include "support/text.h"

namespace cleave::exported {
namespace {

constexpr std::int64_t kSchemaMajor = 8;
constexpr const char* kListingName = "<exported program>";

const std::map<std::int64_t, at::ScalarType>& dtypes_by_number() {
  // clang-format off
  static const std::map<std::int64_t, at::ScalarType> kKnown{
      {1, at::kByte}, {2, at::kChar}, {3, at::kShort}, {4, at::kInt}, {5, at::kLong}, {6, at::kHalf}, {7, at::kFloat},
      {8, at::kDouble}, {9, at::kComplexHalf}, {10, at::kComplexFloat}, {11, at::kComplexDouble}, {12, at::kBool},
      {13, at::kBFloat16}, {28, at::kUInt16}, {29, at::kFloat8_e4m3fn}, {30, at::kFloat8_e5m2},
      {31, at::kFloat8_e4m3fnuz}, {32, at::kFloat8_e5m2fnuz}, {33, at::kFloat8_e8m0fnu}, {34, at::kUInt32},
      {35, at::kUInt64}};
  // clang-format on
  return kKnown;
}

template <class Enum>
Enum read_enum(const JsonView& json, std::string_view what, const std::map<std::int64_t, Enum>& known) {
  const auto found = known.find(read_integer(json));
  if (found == known.end()) {
    fail("it has the unknown {} {}, at {}", what, read_integer(json), json.place());
  }
  return found->second;
}

}  // namespace

Json parse_program(std::string_view text) {
  Json json;
  try {
    json = parse_json(text, "program");
  } catch (const Error& error) {  // Its remedy is for a file that a person wrote.
    const std::string_view cause = error.what();
    fail("{}", cause.substr(0, cause.find('\n')));
  }
  const std::int64_t major = read_integer(JsonView(json, "program")["schema_version"]["major"]);
  if (major != kSchemaMajor) {
    fail("its schema has the major version {}, and Cleave reads {}\n  export it with a torch that Cleave supports",
         major, kSchemaMajor);
  }
  return json;
}

Tagged tagged(const JsonView& json) {
  const std::vector<std::string> keys = json.keys();
  if (keys.size() != 1) {
    fail("{} must have one key, and has {}", json.place(), keys.size());
  }
  return {keys[0], json[keys[0]]};
}

void refuse_tag(const Tagged& unknown) {
  fail("it has '{}', which Cleave cannot import, at {}", unknown.tag, unknown.value.place());
}

std::int64_t read_integer(const JsonView& json) {
  if (!json.raw().is_number_integer()) {
    fail("{} must be an integer", json.place());
  }
  return json.raw().get<std::int64_t>();
}

double read_real(const JsonView& json) {
  using Limits = std::numeric_limits<double>;
  static const std::map<std::string, double> kWords{
      {"Infinity", Limits::infinity()}, {"-Infinity", -Limits::infinity()}, {"NaN", Limits::quiet_NaN()}};
  const auto word = json.is_text() ? kWords.find(json.text()) : kWords.end();
  return word == kWords.end() ? json.number() : word->second;
}

at::ScalarType read_dtype(const JsonView& json) {
  return read_enum(json, "dtype", dtypes_by_number());
}

std::int64_t number_of(at::ScalarType dtype) {
  for (const auto& [number, known] : dtypes_by_number()) {
    if (known == dtype) {
      return number;
    }
  }
  fail("an exported program cannot have the dtype {}", c10::toString(dtype));
}

c10::Layout read_layout(const JsonView& json) {
  static const std::map<std::int64_t, c10::Layout> kKnown{
      {1, c10::kSparse},    {2, c10::kSparseCsr}, {3, c10::kSparseCsc},           {4, c10::kSparseBsr},
      {5, c10::kSparseBsc}, {6, c10::kMkldnn},    {kStridedLayout, c10::kStrided}};
  return read_enum(json, "layout", kKnown);
}

c10::MemoryFormat read_memory_format(const JsonView& json) {
  using Format = c10::MemoryFormat;
  static const std::map<std::int64_t, Format> kKnown{
      {1, Format::Contiguous}, {2, Format::ChannelsLast}, {3, Format::ChannelsLast3d}, {4, Format::Preserve}};
  return read_enum(json, "memory format", kKnown);
}

c10::Device read_device(const JsonView& json) {
  const std::optional<JsonView> index = json.find("index");
  return {json["type"].text() + (index ? fmt::format(":{}", index->count()) : "")};
}

std::vector<std::string> tensors_in(const JsonView& argument) {
  const auto [tag, value] = tagged(argument);
  if (tag == "as_tensor") {
    return {value["name"].text()};
  }
  if (tag == "as_optional_tensor") {
    return tensors_in(value);
  }
  std::vector<std::string> names;
  if (tag == "as_tensors" || tag == "as_optional_tensors") {
    for (const JsonView& item : value.items()) {
      if (const std::optional<JsonView> tensor = tag == "as_tensors" ? item : item.find("as_tensor")) {
        names.push_back((*tensor)["name"].text());
      }
    }
  }
  return names;
}

std::vector<JsonView> subgraphs_of(const JsonView& node) {
  std::vector<JsonView> graphs;
  for (const JsonView& input : node["inputs"].items()) {
    if (const std::optional<JsonView> graph = input["arg"].find("as_graph")) {
      graphs.push_back((*graph)["graph"]);
    }
  }
  return graphs;
}

void visit_nodes(const JsonView& graph, const std::function<void(const JsonView&)>& visit) {
  for (const JsonView& node : graph["nodes"].items()) {
    visit(node);
    for (const JsonView& inner : subgraphs_of(node)) {
      visit_nodes(inner, visit);
    }
  }
}

const c10::FunctionSchema& find_schema(const std::string& target) {
  constexpr std::string_view kPrefix = "torch.ops.";
  const std::size_t first_dot = target.find('.', kPrefix.size());
  const std::size_t last_dot = target.rfind('.');
  if (!target.starts_with(kPrefix) || first_dot >= last_dot) {
    fail("it calls {}, which is no operator", target);
  }
  const std::string name = replaced(target.substr(kPrefix.size(), last_dot - kPrefix.size()), ".", "::");
  const std::string overload = target.ends_with(".default") ? "" : target.substr(last_dot + 1);
  for (const std::shared_ptr<jit::Operator>& op : jit::getAllOperatorsFor(c10::Symbol::fromQualString(name))) {
    if (op->schema().overload_name() == overload) {
      return op->schema();
    }
  }
  if (name.starts_with("aten::")) {
    fail("it uses {}, which this LibTorch lacks\n  build Cleave with the PyTorch that exported it", target);
  }
  fail(
      "it uses the custom operator {}, which is not loaded\n  load its library with --load-library or "
      "cleave::load_library, or import its module in Python",
      name);
}

Listing::Listing(const JsonView& graph) {
  std::string text;
  visit_nodes(graph, [&](const JsonView& node) {
    const std::optional<JsonView> name = node.find("name");
    const std::size_t start = text.size();
    text += one_line((name ? name->text() + " = " : "") + node["target"].text());
    lines_[&node.raw()] = {start, text.size()};
    text += '\n';
  });
  source_ = std::make_shared<jit::Source>(text, kListingName);
}

jit::SourceRange Listing::line_of(const JsonView& node) const {
  const auto [start, end] = lines_.at(&node.raw());
  return {source_, start, end};
}

bool Listing::is_line(const jit::SourceRange& range) {
  return range.source() != nullptr && range.source()->filename() == kListingName;
}

}  // namespace cleave::exported
