#include "transform/prune/places.h"

#include <fmt/ranges.h>
#include <torch/csrc/jit/api/function_impl.h>

#include <algorithm>
#include <ranges>

#include "ir/names.h"
#include "support/fail.h"
#include "support/text.h"

namespace cleave {
namespace {

/// Whether two nodes are in different branches of one `If`.
bool exclude_each_other(const jit::Node* first, const jit::Node* second) {
  for (; first != nullptr; first = enclosing(first)) {
    for (const jit::Node* other = second; other != nullptr; other = enclosing(other)) {
      if (enclosing(first) == enclosing(other)) {
        return first->owningBlock() != other->owningBlock();
      }
    }
  }
  return false;
}

bool is_in_loop(const Place::Site& site) {
  return outermost_loop(site.after) != nullptr;
}

bool always_runs(const Place::Site& site) {
  return enclosing(site.after) == nullptr;
}

/// The place of whichever of `sites` ran last.
Place last_of(std::string name, Place::Kind kind, std::vector<Place::Site> sites) {
  const auto follows = [](const auto& a, const auto& b) { return !exclude_each_other(a.after, b.after); };
  const bool repeats =
      std::ranges::any_of(sites, is_in_loop) || std::ranges::adjacent_find(sites, follows) != sites.end();
  const std::int64_t pick = sites.size() == 1 && always_runs(sites[0]) ? 0 : -1;
  return {std::move(name), kind, std::move(sites), pick, repeats};
}

Place pick_call(const std::string& name, const std::string& path, std::vector<Place::Site> sites, std::int64_t call) {
  const auto count = static_cast<std::int64_t>(sites.size());
  const bool loops = std::ranges::any_of(sites, is_in_loop);
  if (call == 0 || (!loops && (call > count || call < -count))) {
    fail("there is no {}: {} has {}\n  count them from {}#1, or back from {}#-1", name, path,
         loops ? "calls in a loop" : count_of(sites.size(), "call"), path, path);
  }
  const auto is_beside_first = [&](const auto& site) {
    return site.after->owningBlock() == sites[0].after->owningBlock();
  };
  const bool in_range = call <= count && call >= -count;
  const bool counted = in_range && (call > 0 ? std::all_of(sites.begin(), sites.begin() + call, always_runs)
                                             : std::all_of(sites.end() + call, sites.end(), always_runs));
  if (counted || (!loops && std::ranges::all_of(sites, is_beside_first))) {
    return last_of(name, Place::Kind::kModule, {sites[call > 0 ? call - 1 : count + call]});
  }
  return {name, Place::Kind::kModule, std::move(sites), call, /*repeats=*/true};
}

std::vector<Place::Site> sites_of(const std::vector<const Call*>& calls) {
  return c10::fmap(calls, [](const Call* call) {
    return Place::Site{{call->result}, call->last, call->scope->parent(), call->is_partial, call->is_traced_tuple};
  });
}

/// Takes the last "[part]" off a name.
std::optional<std::string> take_part(std::string& name) {
  const std::size_t open = name.rfind('[');
  if (!name.ends_with(']') || open == std::string::npos) {
    return std::nullopt;
  }
  std::string part(trimmed(std::string_view(name).substr(open + 1, name.size() - open - 2)));
  name.resize(open);
  const bool quoted = part.size() >= 2 && part.front() == part.back() && (part[0] == '\'' || part[0] == '"');
  return quoted ? part.substr(1, part.size() - 2) : part;
}

}  // namespace

Places::Places(const jit::Module& module, jit::Function& method, const Inlined& inlined)
    : module_(module), method_(method), inlined_(inlined) {
  for_each_node(inlined.graph->block(), [&](jit::Node* node) {
    for (jit::Value* output : node->outputs()) {
      values_.resize(std::max(values_.size(), output->unique() + 1));
      values_[output->unique()] = output;
    }
  });
  for (const Call& call : inlined.calls) {  // Other methods count only where `forward` is never called.
    std::vector<const Call*>& calls = calls_[call.path];
    if (call.is_forward && !calls.empty() && !calls.front()->is_forward) {
      calls.clear();
    }
    if (calls.empty() || call.is_forward == calls.front()->is_forward) {
      calls.push_back(&call);
    }
  }
  for (const Call& call : inlined.calls) {
    const std::string name = name_of(call);
    if (name.empty() || enclosing(call.last) != nullptr || call.is_traced_tuple || call.result->mustBeNone()) {
      continue;
    }
    own_names_[call.result->unique()] = name;
    const jit::Node* maker = call.result->node();
    for (std::size_t i = 0; maker->kind() == prim::TupleConstruct && i < maker->inputs().size(); ++i) {
      own_names_[maker->input(i)->unique()] = fmt::format("{}[{}]", name, i);
    }
  }
  for (std::size_t i = 1; i < inlined.graph->inputs().size(); ++i) {
    const std::string& name = method.getSchema().arguments()[i].name();
    own_names_[inlined.graph->inputs()[i]->unique()] =
        arguments_.emplace_back(module.hasattr(name) && module.attr(name).isModule() ? "input:" + name : name);
  }
}

/// The user's name for a call, or "" if it is not counted, was pruned, or has no fixed number under control flow.
std::string Places::name_of(const Call& call) const {
  const std::vector<const Call*>& calls = calls_.at(call.path);
  const auto found = std::ranges::lower_bound(calls, &call);
  if (found == calls.end() || *found != &call || call.is_partial) {
    return "";
  }
  if (calls.size() == 1 && outermost_loop(call.last) == nullptr) {
    return call.path;
  }
  if (std::ranges::none_of(calls, [](const Call* each) { return enclosing(each->last) != nullptr; })) {
    return fmt::format("{}#{}", call.path, found - calls.begin() + 1);
  }
  return &call == calls.back() ? call.path + "#-1" : "";
}

const Places::Nodes& Places::nodes() {
  if (!nodes_) {
    const Program program = simplify(*jit::toGraphFunction(method_).graph(), module_._ivalue(), method_.name());
    nodes_.emplace();
    for (const auto& [node, name] : name_nodes(program)) {
      std::vector<std::size_t>& results = nodes_->results[name];
      for (const jit::Value* output : node->outputs()) {
        if (output->unique() < values_.size() && values_[output->unique()] != nullptr) {
          results.push_back(output->unique());
          nodes_->names[output->unique()] = name_of_result(name, output);
        }
      }
    }
  }
  return *nodes_;
}

std::optional<Place> Places::find_module(const std::string& name) const {
  if (const auto found = calls_.find(name); found != calls_.end()) {
    Place place = last_of(name, Place::Kind::kModule, sites_of(found->second));
    if (place.repeats) {
      fail("{} is called {}\n  say which call: {}#1 is the first, and {}#-1 the last", name,
           std::ranges::any_of(place.sites, is_in_loop) ? "in a loop" : count_of(place.sites.size(), "time"), name,
           name);
    }
    return place;
  }
  const std::size_t mark = name.rfind('#');
  if (const auto found = calls_.find(name.substr(0, mark)); found != calls_.end()) {
    const std::optional<std::int64_t> call = parse_integer(std::string_view(name).substr(mark + 1));
    return call ? std::optional(pick_call(name, found->first, sites_of(found->second), *call)) : std::nullopt;
  }
  // A list of modules is never called. It ends with the last call of one of them.
  std::vector<const Call*> inner;
  for (const Call& call : inlined_.calls) {
    if (!name.empty() && is_under(call.path, name) && !is_under(module_path(call.scope->parent()), name)) {
      inner.push_back(&call);
    }
  }
  std::vector<Place::Site> sites = sites_of(inner);
  if (!sites.empty() && std::ranges::all_of(sites, [&](const Place::Site& site) {
        return always_runs(sites.back()) || site.after->owningBlock() == sites.back().after->owningBlock();
      })) {
    sites.erase(sites.begin(), sites.end() - 1);
  }
  return sites.empty() ? std::nullopt : std::optional(last_of(name, Place::Kind::kModule, std::move(sites)));
}

std::optional<Place> Places::find_whole(const std::string& name) {
  jit::Graph& graph = *inlined_.graph;
  if (name.empty()) {
    return Place{
        name, Place::Kind::kResult, {{{graph.outputs()[0]}, graph.return_node()->prev(), graph.current_scope()}}};
  }
  if (std::optional<Place> place = find_module(name)) {
    return place;
  }
  for (std::size_t i = 0; i < arguments_.size(); ++i) {
    if (name == arguments_[i] || name == "input:" + arguments_[i]) {
      return Place{
          name, Place::Kind::kArgument, {{{graph.inputs()[i + 1]}, graph.param_node(), graph.current_scope()}}};
    }
  }
  if (name.find("::") == std::string::npos || !nodes().results.contains(name)) {
    return std::nullopt;
  }
  const std::vector<jit::Value*> values =
      c10::fmap(nodes().results.at(name), [&](std::size_t at) { return values_[at]; });
  if (values.empty()) {
    fail("the node {} has no result\n  name a node that makes the value, or a module that returns it", name);
  }
  return last_of(name, Place::Kind::kNode, {{values, values[0]->node(), values[0]->node()->scope()}});
}

Place Places::find(const std::string& name, std::string_view key) {
  std::string whole(trimmed(name));
  std::vector<std::string> parts;
  const c10::TypeKind result = inlined_.graph->outputs()[0]->type()->kind();
  const auto is_numbered = [](const c10::ClassAttribute& each) { return parse_integer(each.getName()).has_value(); };
  if (parse_integer(whole) && (result == c10::TypeKind::TupleType || result == c10::TypeKind::ListType) &&
      std::ranges::none_of(module_.type()->getAttributes(), is_numbered)) {
    whole = "[" + whole + "]";
  }
  const std::string spelled = whole;
  for (;;) {
    if (std::optional<Place> place = find_whole(whole)) {
      if (std::ranges::any_of(place->sites, &Place::Site::is_partial)) {
        fail(
            "{} no longer returns what it did: the model has been pruned\n  name a node inside it, or prune the "
            "original",
            whole);
      }
      refuse_lost_result(*place);
      place->name = spelled.empty() ? "the result" : spelled;
      place->parts.assign(parts.rbegin(), parts.rend());
      return *std::move(place);
    }
    const std::optional<std::string> part = take_part(whole);
    if (!part) {
      refuse_unknown(whole, key);
    }
    parts.push_back(*part);
  }
}

/// Tracing keeps neither a tensor that only passed through a module, nor the order of a module's results.
void Places::refuse_lost_result(const Place& place) {
  if (place.kind != Place::Kind::kModule) {
    return;
  }
  for (const Place::Site& site : place.sites) {
    const jit::Value* result = site.values[0];
    if (result->type()->kind() == c10::TypeKind::NoneType) {
      fail(
          "{} returns nothing, as is so when a traced module hands its input on\n  name the module or the node that "
          "makes the tensor",
          place.name);
    }
    if (site.is_traced_tuple) {
      std::vector<std::string> names;
      for (const jit::Value* field : result->node()->inputs()) {
        names.push_back(node_name_of(field).value_or("another value"));
      }
      fail("{} was traced or exported, which has put its results in another order\n  name their nodes instead: {}",
           place.name, fmt::join(names, ", "));
    }
  }
}

void Places::refuse_unknown(const std::string& name, std::string_view key) {
  std::vector<std::string> names = modules();
  names.insert(names.end(), arguments_.begin(), arguments_.end());
  if (calls_.empty() || name.find_first_of("/:") != std::string::npos) {
    std::ranges::copy(std::views::keys(nodes().results), std::back_inserter(names));
  }
  bool exists = false;
  for (const auto& each : module_.named_modules()) {
    exists = exists || each.name == name;
  }
  fail("{} has '{}', {}\n  the nearest names are: {}\n  cleave inspect --names lists them all", key, name,
       exists           ? fmt::format("a module that {} never calls", method_.name())
       : calls_.empty() ? "which is no node; the model calls no modules, as is so after freezing"
                        : "which is no module, node or argument",
       fmt::join(nearest(name, names), ", "));
}

std::optional<std::string> Places::name_of(const jit::Value* value) {
  const auto own = own_names_.find(value->unique());
  return own == own_names_.end() ? node_name_of(value) : own->second;
}

std::optional<std::string> Places::node_name_of(const jit::Value* value) {
  const auto found = nodes().names.find(value->unique());
  return found == nodes().names.end() || enclosing(value->node()) != nullptr ? std::nullopt
                                                                             : std::optional(found->second);
}

bool Places::runs(const jit::Node* node) {
  return std::ranges::any_of(node->outputs(),
                             [&](const jit::Value* each) { return nodes().names.contains(each->unique()); });
}

std::vector<std::string> Places::modules() const {
  std::vector<std::string> names = c10::fmap(inlined_.calls, [&](const Call& call) { return name_of(call); });
  std::erase(names, "");
  return names;
}

std::vector<std::string> Places::results() const {
  const jit::Value* result = inlined_.graph->outputs()[0];
  const auto tuple = result->type()->cast<c10::TupleType>();
  std::vector<std::string> names;
  for (std::size_t i = 0; i < (tuple ? tuple->elements().size() : 0); ++i) {
    names.push_back(fmt::format("[{}]", i));
  }
  return names;
}

}  // namespace cleave
