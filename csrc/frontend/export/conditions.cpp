#include "export/conditions.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <set>
#include <span>
#include <sstream>

#include "export/arithmetic.h"
#include "ir/values.h"
#include "support/fail.h"
#include "support/text.h"

namespace cleave::exported {
namespace {

constexpr const char* kExportedFor = ", and the model was exported for ";

/// The names of the symbols in a sympy expression.
std::set<std::string> symbols_in(const std::string& expression) {
  constexpr std::string_view kStart = "Symbol('";
  std::set<std::string> names;
  for (std::size_t at = expression.find(kStart); at != std::string::npos; at = expression.find(kStart, at)) {
    at += kStart.size();
    names.insert(expression.substr(at, expression.find('\'', at) - at));
  }
  return names;
}

/// "L['x'].size()[0] % 2 == 0" gives "x.size()[0] % 2 == 0".
std::string readable(std::string guard) {
  for (std::size_t at = guard.find("L['"); at != std::string::npos; at = guard.find("L['", at)) {
    guard.erase(at, 3);
    if (const std::size_t end = guard.find("']", at); end != std::string::npos) {
      guard.erase(end, 2);
    }
  }
  return guard;
}

class ConditionEmitter {
 public:
  ConditionEmitter(const JsonView& program, const Arguments& arguments, const Bindings& bindings)
      : program_(program), arguments_(arguments), bindings_(bindings), graph_(bindings.graph()) {}

  void run() {
    for (const Leaf& leaf : arguments_.leaves) {
      const Tagged spec = tagged(leaf.spec);
      if (spec.tag == "as_tensor") {
        check_tensor(leaf, bindings_.meta(spec.value["name"].text()));
      } else if (spec.tag == "as_sym_int") {
        const JsonView values = program_["graph_module"]["graph"]["sym_int_values"];
        check_size({leaf.name, leaf.value}, values[spec.value["as_name"].text()]);
      } else {
        check_constant(leaf, read_constant(spec).value_or(c10::IValue()));
      }
    }
    for (const auto& [stride, exported] : strides_) {
      check_size(stride, exported);
    }
    for (const auto& [size, expression] : derived_) {
      check_derived(size, expression);
    }
    if (const std::optional<JsonView> guards = program_.find("guards_code")) {
      std::set<std::string> seen;
      for (const std::string& guard : guards->texts()) {
        if (seen.insert(guard).second) {
          check_guard(guard);
        }
      }
    }
  }

 private:
  /// A dimension of an argument, or an argument that is an int.
  struct Size {
    std::string name;
    jit::Value* value;
  };

  void require(c10::Symbol relation, const Size& size, const jit::NamedValue& wanted, const std::string& condition) {
    emit_require(graph_.insert(relation, {size.value, wanted}),
                 {size.name + " is ", size.value, kExportedFor + condition});
  }

  [[nodiscard]] bool has_as_strided() const {
    bool found = false;
    visit_nodes(program_["graph_module"]["graph"], [&](const JsonView& node) {
      found = found || node["target"].text().starts_with("torch.ops.aten.as_strided");
    });
    return found;
  }

  void check_constant(const Leaf& leaf, const c10::IValue& constant) {
    if (constant.isDouble() && std::isnan(constant.toDouble())) {
      require(aten::ne, {leaf.name, leaf.value}, leaf.value, "nan");
    } else if (!constant.isNone()) {  // An argument's type says that it is None.
      std::ostringstream text;
      text << constant;
      require(aten::eq, {leaf.name, leaf.value}, constant, text.str());
    }
  }

  void check_tensor(const Leaf& leaf, const JsonView& meta) {
    const at::ScalarType dtype = read_dtype(meta["dtype"]);
    emit_require(graph_.insert(aten::eq, {graph_.insert(prim::dtype, {leaf.value}), dtype}),
                 {fmt::format("{} has another dtype than {}, which the model was exported for", leaf.name,
                              c10::getDtypeNames(dtype).first)});
    const std::vector<JsonView> sizes = meta["sizes"].items();
    require(aten::eq, {leaf.name + ".dim()", graph_.insert(aten::dim, {leaf.value})}, std::ssize(sizes),
            std::to_string(sizes.size()));
    for (std::int64_t dim = 0; dim < std::ssize(sizes); ++dim) {
      check_size({fmt::format("{}.size({})", leaf.name, dim), graph_.insert(aten::size, {leaf.value, dim})},
                 sizes[dim]);
    }
    if (uses_strides_) {
      const std::vector<JsonView> strides = meta["strides"].items();
      for (std::int64_t dim = 0; dim < std::ssize(strides); ++dim) {
        strides_.emplace_back(
            Size{fmt::format("{}.stride({})", leaf.name, dim), graph_.insert(aten::stride, {leaf.value, dim})},
            strides[dim]);
      }
    }
  }

  void check_size(const Size& size, const JsonView& exported) {
    const Tagged wanted = tagged(exported);
    if (wanted.tag != "as_expr") {
      const std::int64_t fixed = read_integer(wanted.value);
      require(aten::eq, size, fixed, std::to_string(fixed));
      return;
    }
    const std::string expression = wanted.value["expr_str"].text();
    const std::set<std::string> names = symbols_in(expression);
    if (expression.starts_with("Symbol(") && names.size() == 1 && !symbols_.contains(*names.begin())) {
      define(*names.begin(), size);
    } else {
      derived_.emplace_back(size, expression);
    }
  }

  /// Gives a symbol its value, and checks its range.
  void define(const std::string& symbol, const Size& size) {
    symbols_.emplace(symbol, size);
    const std::optional<JsonView> range = program_["range_constraints"].find(symbol);
    if (const std::optional<JsonView> least = range ? range->find("min_val") : std::nullopt) {
      const bool always_holds = size.value->node()->kind() == aten::size && read_integer(*least) <= 0;
      if (!always_holds) {
        require(aten::ge, size, read_integer(*least), fmt::format("at least {}", read_integer(*least)));
      }
    }
    if (const std::optional<JsonView> most = range ? range->find("max_val") : std::nullopt) {
      require(aten::le, size, read_integer(*most), fmt::format("at most {}", read_integer(*most)));
    }
  }

  /// `unknown` is the value of a symbol that has none yet.
  jit::Value* evaluate(const std::string& expression, jit::Value* unknown = nullptr) {
    return emit_expression(graph_, expression, [&](const std::vector<std::string>& path) {
      const auto found = symbols_.find(path[0]);
      TORCH_CHECK(found != symbols_.end() || unknown != nullptr, "no argument gives ", path[0]);
      return found == symbols_.end() ? unknown : found->second.value;
    });
  }

  /// Checks a size that is a function of symbols, such as 2 * s0 + 1. If no size is s0 itself, it is solved for as if
  /// the function were linear. A wrong solution fails the check, and so lets no wrong size through.
  void check_derived(const Size& size, const std::string& expression) {
    std::vector<std::string> unknown;
    std::vector<std::string> sources;
    for (const std::string& symbol : symbols_in(expression)) {
      if (symbols_.contains(symbol)) {
        sources.push_back(symbols_.at(symbol).name);
      } else {
        unknown.push_back(symbol);
      }
    }
    if (unknown.size() == 1) {
      jit::Value* offset = evaluate(expression, graph_.insertConstant(0));
      jit::Value* slope = emit_arithmetic("sub", {evaluate(expression, graph_.insertConstant(1)), offset});
      jit::Value* above = emit_arithmetic("sub", {size.value, offset});
      emit_require(emit_arithmetic("eq", {emit_arithmetic("mod", {above, slope}), graph_.insertConstant(0)}),
                   {size.name + " is ", size.value, std::string(kExportedFor), slope, std::string(" * n + "), offset});
      define(unknown[0], {"the factor n of " + size.name, emit_arithmetic("floordiv", {above, slope})});
    }
    jit::Value* wanted = evaluate(expression);
    emit_require(emit_arithmetic("eq", {size.value, wanted}),
                 {size.name + " is ", size.value, std::string(kExportedFor), wanted,
                  sources.empty() ? "" : fmt::format(", to go with {}", fmt::join(sources, " and "))});
  }

  void check_guard(const std::string& guard) {
    std::vector<const Leaf*> involved;
    jit::Value* holds = emit_expression(graph_, guard, [&](const std::vector<std::string>& path) {
      std::span<const std::string> rest(path);
      const Leaf& leaf = take_leaf(rest);
      if (std::ranges::count(involved, &leaf) == 0) {
        involved.push_back(&leaf);
      }
      return property_of(leaf, rest);
    });
    std::vector<jit::NamedValue> parts{"the model was exported for " + readable(guard)};
    for (const Leaf* leaf : involved) {
      const bool has_sizes = is_tensor(leaf->value->type());
      parts.emplace_back(fmt::format(", and {} {} ", leaf->name, has_sizes ? "has the sizes" : "is"));
      parts.emplace_back(has_sizes ? graph_.insert(aten::size, {leaf->value}) : leaf->value);
    }
    emit_require(emit_number_as(holds, c10::BoolType::get()), parts);
  }

  [[nodiscard]] const Pytree* argument(const std::string& name) const {
    const auto found = std::ranges::find(arguments_.declared, name, &c10::Argument::name);
    return found == arguments_.declared.end() ? nullptr : &arguments_.trees[found - arguments_.declared.begin()];
  }

  /// Takes the names that lead to a leaf off the front of `path`. Guards name arguments as the model's code does: they
  /// have `args[0]` for the argument `args_0`, and `kwargs['mask']` for `mask`. A strict export numbers the leaves.
  const Leaf& take_leaf(std::span<const std::string>& path) const {
    const Pytree* tree = argument(path[0]);
    if (tree == nullptr && path.size() > 1) {
      const std::string group = path[0];
      path = path.subspan(1);
      if (group == "flat_args") {
        const Leaf& leaf = arguments_.leaves.at(parse_integer(path[0]).value_or(-1));
        path = path.subspan(1);
        return leaf;
      }
      tree = argument(parse_integer(path[0]) ? group + "_" + path[0] : path[0]);
    }
    for (path = path.subspan(1); tree != nullptr && tree->kind != Pytree::Kind::kLeaf; path = path.subspan(1)) {
      TORCH_CHECK(!path.empty(), "it names a container");
      const auto key = std::ranges::find(tree->keys, path[0], text_of_key);
      const std::size_t at = key != tree->keys.end() || tree->kind == Pytree::Kind::kDict
                                 ? key - tree->keys.begin()
                                 : parse_integer(path[0]).value_or(-1);
      tree = at < tree->children.size() ? &tree->children[at] : nullptr;
    }
    TORCH_CHECK(tree != nullptr, "it names no argument");
    return arguments_.leaves[tree->leaf];
  }

  jit::Value* property_of(const Leaf& leaf, std::span<const std::string> path) {
    if (path.empty()) {
      return leaf.value;
    }
    TORCH_CHECK(is_tensor(leaf.value->type()), leaf.name, " is no tensor");
    if (path.size() == 1 && path[0] == "storage_offset") {
      return graph_.insert(c10::Symbol::aten("storage_offset"), {leaf.value});
    }
    const std::optional<std::int64_t> dim = path.size() == 2 ? parse_integer(path[1]) : std::nullopt;
    if (!dim || (path[0] != "size" && path[0] != "shape" && path[0] != "stride")) {
      fail("it asks for {}", path[0]);
    }
    return graph_.insert(path[0] == "stride" ? aten::stride : aten::size, {leaf.value, *dim});
  }

  const JsonView& program_;
  const Arguments& arguments_;
  const Bindings& bindings_;
  jit::Graph& graph_;
  bool uses_strides_ = has_as_strided();  ///< The export has put the example's into the graph as numbers.
  std::vector<std::pair<Size, JsonView>> strides_;
  std::map<std::string, Size> symbols_;
  std::vector<std::pair<Size, std::string>> derived_;  ///< Checked last, when the symbols have their values.
};

}  // namespace

void emit_conditions(const JsonView& program, const Arguments& arguments, const Bindings& bindings) {
  ConditionEmitter(program, arguments, bindings).run();
}

}  // namespace cleave::exported
