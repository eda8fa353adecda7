// Generates tokens from a decoder that torch_cleave.dispatch placed and torch_cleave.save wrote. It needs no Python.
//
//   generate DECODER.pt COUNT TOKEN...
//
// It prints the COUNT likeliest tokens that follow the prompt. The cache stays on its devices throughout.

#include <ATen/core/grad_mode.h>
#include <ATen/ops/tensor.h>
#include <cleave/cleave.h>

#include <charconv>
#include <iostream>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace {

/// One sequence of tokens, with its cache.
class Sequence {
 public:
  Sequence(const torch::jit::Module& decoder, std::int64_t max_piece)
      : decoder_(decoder), max_piece_(max_piece), cache_(decoder.get_method("start")({})) {}

  /// Appends tokens, and returns the likeliest next one.
  std::int64_t extend(const std::vector<std::int64_t>& tokens) {
    at::Tensor logits;
    for (const at::Tensor& piece : at::tensor(tokens).view({1, -1}).split(max_piece_, /*dim=*/1)) {
      // The cache is moved all the way into the call, which then frees each tensor as it replaces it.
      cleave::Inputs arguments{piece, c10::IValue()};
      arguments[1] = std::move(cache_);
      const c10::IValue result = decoder_.get_method(piece.size(1) == 1 ? "decode" : "prefill")(std::move(arguments));
      logits = result.toTupleRef().elements()[0].toTensor();
      cache_ = result.toTupleRef().elements()[1];
    }
    return logits.argmax().item<std::int64_t>();
  }

 private:
  torch::jit::Module decoder_;
  std::int64_t max_piece_;
  c10::IValue cache_;
};

std::int64_t number_in(std::string_view text) {
  std::int64_t number = -1;
  if (std::from_chars(text.begin(), text.end(), number).ptr != text.end() || number < 0) {
    throw std::runtime_error("'" + std::string(text) + "' is no count and no token; give whole numbers");
  }
  return number;
}

}  // namespace

int main(int count, char** arguments) try {
  if (count < 4) {
    std::cerr << "usage: generate DECODER.pt COUNT TOKEN...\n";
    return 2;
  }
  const std::int64_t wanted = number_in(arguments[2]);
  std::vector<std::int64_t> tokens;
  for (int at = 3; at < count; ++at) {
    tokens.push_back(number_in(arguments[at]));
  }
  const torch::jit::Module decoder = cleave::load(arguments[1]);
  const auto limits = cleave::plan_of(decoder).value_or(cleave::Plan()).limits;
  if (!limits.contains("max_piece")) {
    throw std::runtime_error("the file is no saved decoder; write one with torch_cleave.dispatch and save");
  }
  if (wanted > limits.at("max_length") - std::ssize(tokens)) {
    throw std::runtime_error("max_length is " + std::to_string(limits.at("max_length")) + "; ask for fewer tokens");
  }

  const at::NoGradGuard no_grad;
  Sequence sequence(decoder, limits.at("max_piece"));
  for (std::int64_t left = wanted; left > 0; --left) {
    tokens = {sequence.extend(tokens)};
    std::cout << tokens[0] << (left > 1 ? " " : "\n");
  }
  return 0;
} catch (const std::exception& error) {
  std::cerr << "error: " << error.what() << "\n";
  return 1;
}
