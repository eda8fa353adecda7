#pragma once

#include <map>
#include <optional>

#include "ir/inline_calls.h"

namespace cleave {

/// What a user's name for a value (a module, a node, an argument or the result) stands for in an inlined graph.
struct Place {
  enum class Kind : std::uint8_t { kModule, kNode, kArgument, kResult };

  /// A point in the program, and the values that are there. Several make a tuple.
  struct Site {
    std::vector<jit::Value*> values;
    jit::Node* after;
    jit::ScopePtr scope;
    bool is_partial = false;  ///< Pruning has changed what the call returns.
    bool is_traced_tuple = false;
  };

  std::string name;
  Kind kind = Kind::kModule;
  std::vector<Site> sites{};
  /// If control flow decides which sites run, which of the runs is meant: 1 is the first, -1 the last. Otherwise 0.
  std::int64_t pick = 0;
  bool repeats = false;              ///< The sites may run more than once in all.
  std::vector<std::string> parts{};  ///< The indices, keys and fields that lead from the value to what is meant.
};

/// Translates between the names that users give and the values of an inlined method.
class Places {
 public:
  /// `inlined` is `method` with its calls inlined. `find` is valid only until that graph is changed.
  Places(const jit::Module& module, jit::Function& method, const Inlined& inlined);

  /// Throws, with the nearest names, if `name` is unknown. `key` is the option that it came from, for the error.
  Place find(const std::string& name, std::string_view key);

  /// A name that `find` takes, for a value that every call makes once. A module's is preferred to a node's.
  std::optional<std::string> name_of(const jit::Value* value);
  std::optional<std::string> node_name_of(const jit::Value* value);

  /// Whether the executor runs a node, as opposed to finding its results unused.
  bool runs(const jit::Node* node);

  /// The names of the modules' results, in program order.
  [[nodiscard]] std::vector<std::string> modules() const;
  [[nodiscard]] const std::vector<std::string>& arguments() const { return arguments_; }
  [[nodiscard]] std::vector<std::string> results() const;

 private:
  /// Node names come from the simplified graph, whose values have the same `unique()` numbers as the inlined graph's.
  struct Nodes {
    std::map<std::string, std::vector<std::size_t>> results;
    std::unordered_map<std::size_t, std::string> names;
  };

  const Nodes& nodes();
  [[nodiscard]] std::string name_of(const Call& call) const;
  std::optional<Place> find_whole(const std::string& name);
  [[nodiscard]] std::optional<Place> find_module(const std::string& name) const;
  void refuse_lost_result(const Place& place);
  [[noreturn]] void refuse_unknown(const std::string& name, std::string_view key);

  const jit::Module& module_;
  jit::Function& method_;
  const Inlined& inlined_;
  std::vector<std::string> arguments_;
  std::unordered_map<std::string, std::vector<const Call*>> calls_;
  std::vector<jit::Value*> values_;  ///< By `unique()` number.
  std::unordered_map<std::size_t, std::string> own_names_;
  std::optional<Nodes> nodes_;
};

}  // namespace cleave
