#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/core/ivalue.h>
#include <c10/util/FunctionRef.h>

#include <string>
#include <string_view>
#include <vector>

namespace cleave {

/// The operators of a fused group, as the model had them. A fused module's code holds it as text.
struct Recipe {
  struct Operand {
    /// kTensor, kInt and kFloat index the group's inputs, and kResult its operations. The letters appear in `text()`.
    enum class Kind : char { kTensor = 't', kInt = 'i', kFloat = 'f', kResult = 's', kLiteral = 'l', kList = '(' };

    Kind kind = Kind::kLiteral;
    std::size_t index = 0;
    c10::IValue literal{};         ///< None, a number, a word, or a list of integers.
    std::vector<Operand> items{};  ///< Those of any other list.
  };

  struct Operation {
    std::string op;  ///< With its overload: "aten::add.Tensor".
    std::vector<Operand> operands{};
    std::size_t results = 1;  ///< Only the last operation may have several. They take the numbers from its own on.

    /// "add" for "aten::add_.Tensor". Empty for an operator that is not ATen's.
    [[nodiscard]] std::string_view name() const;
    /// The operator, unless this LibTorch lacks it.
    [[nodiscard]] std::optional<c10::OperatorHandle> in_this_torch() const;
    /// Calls `visit` on each operand, or on its items if it is a kList.
    void for_each_operand(c10::function_ref<void(const Operand&)> visit) const;
  };

  /// What a group does with its outputs.
  enum class Ending : std::uint8_t {
    kReturn,
    kInArena,  ///< Their memory is the arena's. So is that of any layer's outputs, and of those that are passed on.
    kPassOn,   ///< Only groups read them, so images may stay channels-last. See kernels/layouts.h.
    kKeep,     ///< They depend only on weights, and serve until one of those changes.
  };

  std::vector<Operation> operations;
  std::vector<std::size_t> outputs;
  Ending ending = Ending::kReturn;

  /// The text form, such as "1;aten::add.Tensor t0 t1 1;aten::relu s0;return s1". It starts with the format's version.
  [[nodiscard]] std::string text() const;

  /// Throws for a text that is damaged, or of a newer format.
  static Recipe parse(std::string_view text);

  /// How many inputs of this kind the recipe takes.
  [[nodiscard]] std::size_t count(Operand::Kind kind) const;
};

}  // namespace cleave
