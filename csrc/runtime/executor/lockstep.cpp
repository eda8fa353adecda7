#include "runtime/executor/lockstep.h"

#include <algorithm>
#include <ranges>

#include "ir/outline.h"
#include "ir/values.h"
#include "transform/stream/fetches.h"

namespace cleave {
namespace {

bool changes_a_setting(const jit::Node* node) {
  return node->kind() == prim::Enter || node->kind() == c10::Symbol::aten("set_grad_enabled");
}

}  // namespace

std::shared_ptr<const Lockstep> Lockstep::of(jit::Graph& stage, const std::vector<bool>& is_fixed) {
  if (std::ranges::any_of(all_nodes(stage), changes_a_setting)) {
    return nullptr;
  }
  const auto result = std::make_shared<Lockstep>();
  std::unordered_map<const jit::Value*, std::size_t> numbers;
  std::unordered_set<const jit::Value*> shared;
  for (const jit::Value* input : stage.inputs()) {
    numbers.emplace(input, numbers.size());
    if (is_fixed[input->offset()]) {
      shared.insert(input);
    }
  }
  std::vector<jit::Node*> open;
  const auto close = [&](bool is_shared, const std::vector<jit::Value*>& outputs) {
    const Outline outline = copy_out(std::exchange(open, {}), outputs);
    Piece piece{jit::Code(outline.graph, "stage"), is_shared, {}, {}, {}};
    for (const jit::Value* argument : outline.arguments) {
      piece.inputs.push_back(numbers.at(argument));
    }
    for (const jit::Value* output : outputs) {
      piece.outputs.push_back(numbers.emplace(output, numbers.size()).first->second);
    }
    result->pieces_.push_back(std::move(piece));
  };
  bool shares_a_fetch = false;
  for (jit::Node* node : stage.nodes()) {
    if (is_literal(node)) {
      continue;
    }
    const bool is_shared =
        (starts_or_finishes_a_fetch(node) || node->kind() == prim::device) &&
        std::ranges::all_of(node->inputs(), [&](const jit::Value* each) { return shared.contains(each); });
    if (is_shared && !open.empty()) {
      close(false, results_of(open));
    }
    open.push_back(node);
    if (is_shared) {
      shared.insert(node->output());
      shares_a_fetch = shares_a_fetch || starts_or_finishes_a_fetch(node);
    }
    if (is_shared || !node->blocks().empty() ||
        std::ranges::any_of(node->outputs(), [](const jit::Value* each) { return holds_tensors(each->type()); })) {
      close(is_shared, results_of(open));
    }
  }
  close(false, stage.outputs().vec());
  result->value_count_ = numbers.size();
  std::vector<bool> is_used_later(numbers.size());
  for (Piece& piece : std::views::reverse(result->pieces_)) {
    for (const std::size_t input : piece.inputs) {
      piece.is_last_use.push_back(!is_used_later[input]);
      is_used_later[input] = true;
    }
  }
  return shares_a_fetch ? result : nullptr;
}

void Lockstep::run_piece(const Piece& piece, jit::Stack& values) {
  jit::Stack stack;
  for (std::size_t at = 0; at < piece.inputs.size(); ++at) {
    c10::IValue& value = values[piece.inputs[at]];
    stack.push_back(piece.is_last_use[at] ? std::move(value) : c10::IValue(value));
  }
  jit::InterpreterState(piece.code).run(stack);
  for (std::size_t at = 0; at < piece.outputs.size(); ++at) {
    values[piece.outputs[at]] = std::move(stack[at]);
  }
}

void Lockstep::run(std::span<Member> members) const {
  for (const Member& member : members) {
    member.stack->resize(value_count_);
  }
  for (const Piece& piece : pieces_) {
    const Member* first = nullptr;
    for (Member& member : members) {
      if (member.error) {
        continue;
      }
      jit::Stack& values = *member.stack;
      if (piece.is_shared && first != nullptr) {
        member.error = first->error;
        for (std::size_t at = 0; at < piece.inputs.size(); ++at) {
          values[piece.inputs[at]] = piece.is_last_use[at] ? c10::IValue() : values[piece.inputs[at]];
        }
        for (const std::size_t output : member.error ? std::span<const std::size_t>() : piece.outputs) {
          values[output] = (*first->stack)[output];
        }
      } else {
        first = &member;
        try {
          member.within([&] { run_piece(piece, values); });
        } catch (...) {
          member.error = std::current_exception();
        }
      }
      if (member.error) {
        values.clear();
      }
    }
  }
  for (const Member& member : members) {
    if (!member.error) {
      *member.stack = c10::fmap(pieces_.back().outputs, [&](std::size_t output) { return (*member.stack)[output]; });
    }
  }
}

}  // namespace cleave
