// Each rule against the whole operator, on seeded random shapes, strides, paddings and numbers of pieces.

#include <ATen/ATen.h>
#include <fmt/ranges.h>
#include <torch/csrc/jit/runtime/interpreter.h>

#include <random>
#include <set>

#include <ranges>
#include "api/planning.h"
#include "frontend/binding.h"
#include "helpers/forced_cuts.h"
#include "helpers/random_program.h"
#include "ir/node_kinds.h"
#include "shard/planned.h"
#include "shard/rule_builder.h"
#include "support/text.h"

namespace cleave::test {
namespace {

/// An expression of the tensors x, y and z, with a letter for each of their dimensions. A digit is that size, and `#`
/// in front makes indices below 5. In the code, a letter after `$` is a size too. Capital letters are the settings of
/// `draw_sizes`, which are the same in all calls. `cuts` is how many dimensions of the result a rule must allow.
struct RuleCase {
  std::string code;
  std::string tensors;
  std::size_t cuts;
};

using Sizes = std::map<char, std::int64_t>;

Sizes draw_sizes(std::mt19937& random) {
  const auto between = [&](std::int64_t low, std::int64_t high) {
    return low + static_cast<std::int64_t>(random() % (high - low + 1));
  };
  Sizes sizes{{'K', between(1, 4)}, {'S', between(1, 3)}, {'D', between(1, 2)},
              {'P', between(0, 3)}, {'Q', between(0, 2)}, {'U', 1 << between(0, 2)},
              {'B', between(0, 1)}, {'C', between(2, 4)}, {'O', between(2, 5)}};
  sizes['H'] = between(0, sizes['K'] / 2);  // A pool's padding.
  sizes['R'] = between(0, sizes['K'] - 1);  // A convolution's.
  sizes['E'] = between(0, sizes['S'] - 1);  // A transposed convolution's output padding.
  for (const char letter : std::string("abcde")) {
    sizes[letter] = between(2, 6);
  }
  for (const char letter : std::string("hwt")) {
    sizes[letter] = between(10, 19);
  }
  return sizes;
}

/// A tensor whose dimensions lie in memory in a random order, if `shuffles`.
at::Tensor draw_tensor(std::string_view letters, const Sizes& sizes, bool shuffles, std::mt19937& random) {
  std::vector<std::int64_t> shape;
  for (const char letter : letters.substr(letters.starts_with('#') ? 1 : 0)) {
    shape.push_back(std::isdigit(letter) != 0 ? letter - '0' : sizes.at(letter));
  }
  std::vector<std::int64_t> order(shape.size());
  std::iota(order.begin(), order.end(), 0);
  if (shuffles) {
    std::ranges::shuffle(order, random);
  }
  const at::Tensor numbers = at::empty_permuted(shape, order).copy_(normal(shape, static_cast<int>(random() % 1000)));
  return letters.starts_with('#') ? (numbers * 100).to(at::kLong).remainder(5) : numbers;
}

Inputs draw_inputs(const RuleCase& each, const Sizes& sizes, std::mt19937& random) {
  Inputs inputs;
  const bool shuffles = each.code.find("view(") == std::string::npos && random() % 2 == 0;
  for (const auto& word : std::views::split(each.tensors, ',')) {
    inputs.emplace_back(draw_tensor({word.begin(), word.end()}, sizes, shuffles, random));
  }
  inputs.resize(3, at::zeros({}));
  return inputs;
}

std::string filled(std::string code, const Sizes& sizes) {
  code = replaced(code, "$B?", sizes.at('B') == 1 ? "True" : "False");
  for (const auto& [letter, size] : sizes) {
    code = replaced(code, std::string{'$', letter}, std::to_string(size));
  }
  return code;
}

std::vector<RuleCase> rule_cases() {
  std::vector<RuleCase> cases{
      {"torch.atan2(x, y) * z", "abc,b1,c", 3},
      {"torch.where(x > 0, y, z).masked_fill(y < 0, 2.0)", "abc,abc,c", 3},
      {"torch.rsub(x, y).div(z).clamp(-1, 1).floor_divide(0.25)", "ab,ab,b", 2},
      {"(((x > 0) & (y > 0)) | (z > 0)) ^ (x > y)", "ab,ab,ab", 2},
      {"torch.sin(x).add_(y).relu_()", "abc,bc", 3},
      {"torch.sin(x).to(7).type_as(y).contiguous().detach().clone()", "abc,d", 3},
      {"torch._to_copy(torch.alias(x))", "ab", 2},
      {"torch.zeros_like(x) + torch.ones_like(x) + torch.full_like(x, 3)", "ab", 2},
      {"torch.threshold(x, 0.1, 2.0)", "ab", 2},
      {"torch.alpha_dropout(torch.feature_dropout(torch.dropout(x, 0.5, False), 0.5, False), 0.5, False) + 1", "abc",
       3},
      {"torch.batch_norm(x, y, y, y, z, False, 0.1, 9.0, False)", "aCbc,C,C", 3},
      {"torch._native_batch_norm_legit_no_training(x, y, y, y, z, 0.1, 9.0)[0]", "aCb,C,C", 2},
      {"torch.prelu(x, y)", "aCb,C", 2},
      {"torch.cumsum(torch.log_softmax(torch.softmax(x, 1), -2), 1)", "abc", 2},
      {"torch._safe_softmax(torch._log_softmax(torch._softmax(x, 2, False), 2, False), 2)", "abc", 2},
      {"torch.rms_norm(torch.layer_norm(x, [$C, $O], y, z), [$O])", "abCO,CO,CO", 2},
      {"torch.native_layer_norm(x, [$O], y, None, 1e-5)[0]", "abO,O", 2},
      {"torch.instance_norm(torch.group_norm(x, 2, y), y, None, None, None, True, 0.1, 1e-5, False)", "a4h,4", 1},
      {"x.sum(1) + x.mean([1]) + x.var(1) + x.std([1]) + x.amax(1) + x.amin([-2]) + x.logsumexp(1)", "abc", 2},
      {"x.argmax(1, True) + x.argmin(1, True) + x.any(1, True) + x.all(1, True)", "abc", 2},
      {"torch.linalg_vector_norm(x, 2, [0, 2]) + torch.norm(x, 2, [0, 2])", "abc", 1},
      {"torch.linear(x, y, z)", "abc,dc,d", 3},
      {"torch.matmul(x, y)", "abcd,bde", 4},
      {"torch.matmul(x, y)", "d,bde", 2},
      {"torch.mm(x, y)", "ab,bc", 2},
      {"torch.bmm(x, y)", "abc,acd", 3},
      {"torch.addmm(z, x, y, beta=2, alpha=3)", "ab,bc,c", 2},
      {"torch.baddbmm(z, x, y)", "abc,acd,1bd", 3},
      {"torch.einsum('...qd,...kd,k->...kq', [x, y, z])", "abd,acd,c", 3},
      {"torch.embedding(x, y)", "5d,#ab", 3},
      {"torch.scaled_dot_product_attention(x, y, y, z)", "abhd,abwd,1hw", 3},
      {"torch.scaled_dot_product_attention(x, y, z, None, 0.0, True)", "abhd,abwd,abwe", 3},
      {"torch.scaled_dot_product_attention(x, y, y, z > -1.5, enable_gqa=True)", "a6hd,a3wd,hw", 1},
      {"torch.conv1d(x, y, z, [$S], [$R], [$D])", "aCh,OCK,O", 3},
      {"torch.conv2d(x, y, z, [$S, 1], [$R, $Q], [$D, 1])", "aChw,OCK3,O", 4},
      {"torch.conv2d(x, y, None, [$S], [$R], [$D], 2)", "4hw,62KK", 2},
      {"torch.conv2d(x, y, None, [1], 'same', [$D])", "aChw,OCK3", 4},
      {"torch._convolution_mode(x, y, None, [$S], 'valid', [$D], 1)", "aCh,OCK", 3},
      {"torch.conv3d(x, y, None, [$S], [$H, 1, $H], [1])", "1Chwt,OCK2K", 4},
      {"torch.convolution(x, y, z, [$S], [$R], [$D], False, [0], 1)", "aCh,OCK,O", 3},
      {"torch._convolution(x, y, z, [$S], [$Q], [$D], True, [$E], 1, False, False, False, False)", "aCh,COK,O", 3},
      {"torch.conv_transpose1d(x, y, None, [$S], [$P], [$E], 2, [$D])", "a4h,43K", 2},
      {"torch.conv_transpose2d(x, y, z, [$S], [$Q], [$E], 1, [$D])", "aChw,COK3,O", 4},
      {"torch.conv_transpose3d(x, y, None, [2], [0])", "1Cabc,CO222", 4},
      {"torch.max_pool1d(x, [$K], [$S], [$H], [$D], $B?)", "abh", 3},
      {"torch.max_pool2d(x, [$K, 3], [$S, 2], [$H, 1], [1], $B?)", "abhw", 4},
      {"torch.max_pool2d_with_indices(x, [2])[0]", "ahw", 3},
      {"torch.max_pool3d(x, [$K], [$S], [$H])", "ahwt", 4},
      {"torch.avg_pool1d(x, [$K], [$S], [$H], $B?, False)", "abh", 3},
      {"torch.avg_pool2d(x, [$K, 3], [$S, 2], [$H, 1], $B?, True)", "abhw", 4},
      {"torch.adaptive_avg_pool1d(torch.adaptive_avg_pool2d(x, [3, 4]), [2])", "ahw", 1},
      {"torch.adaptive_max_pool2d(torch.adaptive_avg_pool3d(x, [3, 3, 3]), [2, 1])[0]", "ahwt", 1},
      {"torch.upsample_nearest1d(x, [x.size(2) * $U])", "abh", 3},
      {"torch.upsample_nearest2d(x, None, [$U.0, 2.0])", "abcd", 4},
      {"torch.upsample_nearest2d(x, None, [3.0, 2.0])", "abcd", 4},
      {"torch.upsample_nearest2d(x, [y.size(0), y.size(1)])", "abhc,wd", 4},
      {"torch.upsample_nearest3d(x, None, [2.0, 1.0, $U.0])", "1bcde", 4},
      {"torch.upsample_linear1d(x, [x.size(2) * $U], False)", "abh", 3},
      {"torch.upsample_bilinear2d(x, None, False, [$U.0, 2.0])", "abhc", 4},
      {"torch.upsample_bilinear2d(x, None, True, [2.0, 2.0])", "abcd", 4},
      {"torch.upsample_bilinear2d(x, [y.size(0), y.size(1)], $B?)", "abhc,wd", 4},
      {"torch.upsample_bilinear2d(x, [x.size(2) * 3, x.size(3) * 2], False, 3.0, 2.0)", "abhc", 4},
      {"torch.upsample_linear1d(x, [y.size(0)], $B?)", "abh,c", 3},
      {"torch.upsample_trilinear3d(x, None, False, [2.0, 2.0, $U.0])", "1bcde", 4},
      {"torch.constant_pad_nd(x, [$P, $Q, $K, 0], 1.5)", "abc", 3},
      {"torch.pad(x, [$P, $Q, $K, 1], 'reflect')", "ahw", 3},
      {"torch.pad(x, [$P, 1], 'circular')", "abh", 2},
      {"torch.replication_pad1d(torch.reflection_pad1d(x, [$P, $K]), [$Q, $P])", "abh", 3},
      {"torch.replication_pad2d(torch.reflection_pad2d(x, [$P, $K, 0, $Q]), [$Q, $P, 1, 0])", "ahw", 3},
      {"torch.sin(x.permute(2, 0, 1).transpose(0, -1).unsqueeze(-2))", "abc", 3},
      {"torch.sin(x.t()) + torch.numpy_T(x)", "ab", 2},
      {"torch.sin(x.select(1, -1).squeeze(1))", "ab1c", 2},
      {"torch.sin(x[:, 1::2, :]) + x.narrow(1, 1, 1) + x[:, -1:]", "ahc", 2},
      {"self.parts(x)", "a6c", 2},
      {"torch.cat([x, y], 1) + torch.cat([y, x], -2)", "abc,adc", 2},
      {"torch.stack([x, y], 1)", "ab,ab", 2},
      {"torch.sin(x.expand(2, -1, 3, x.size(2)))", "a1c", 2},
      {"torch.sin(torch.sin(x).view(-1, x.size(2))).view(x.size()[0], x.size(1), 2, -1) + 1", "ab6", 2},
      {"torch._unsafe_view(torch.sin(x.reshape(x.size(0), -1)), [x.size(0), 1, -1]) + 1", "abc", 1},
      {"torch.sin(torch.sin(x).flatten(0, 1)).unflatten(0, [x.size(0), x.size(1)]) + 1", "abc", 3},
      // Queries that a reshape has merged from two dimensions.
      {"torch.scaled_dot_product_attention(torch.sin(x).flatten(2, 3), y, y, None, 0.0, True).unflatten(2, [x.size(2), "
       "-1]) + 1",
       "abcde,abwe", 3},
      // Heads, from their projection on.
      {"torch.softmax(torch.linear(x, self.w, y).unflatten(-1, [-1, 2]).transpose(1, 2), -1)", "ab3,8", 3},
      // Windows in a row, and a tensor that two of them read.
      {"torch.conv2d(torch.conv2d(x, y, None, [$S], [$R]).relu_(), z, None, [1], [1])", "1Chw,OCKK,2O33", 2},
      {"torch.max_pool2d(torch.sin(x), [3], [1], [1]) + torch.avg_pool2d(torch.sin(x), [5], [1], [2])", "1bhw", 3},
  };
  for (const char* name : {"relu", "relu6", "leaky_relu", "elu", "selu", "celu", "gelu", "silu", "mish", "softplus",
                           "hardswish", "hardsigmoid", "hardtanh", "log_sigmoid", "square"}) {
    cases.push_back({fmt::format("torch.{}(x)", name), "ab", 2});
  }
  return cases;
}

constexpr const char* kParts = R"(
def parts(self, x: Tensor):
  a, b = x.chunk(2, 1)
  c, d = x.split(4, 1)
  e, f = x.split_with_sizes([1, 5], 1)
  g, h, i = a.unbind(1)
  return torch.cat([b, d, c, f, e], 1) + (g * h * i).unsqueeze(1)
)";

/// What a graph returns, or else that it raises.
c10::IValue result_of(const std::shared_ptr<jit::Graph>& graph, const Module& module, Inputs inputs) {
  inputs.insert(inputs.begin(), module._ivalue());
  try {
    jit::InterpreterState(jit::Code(graph, "forward")).run(inputs);
  } catch (const std::exception&) {
    return "raises";
  }
  return inputs.front();
}

/// Whether the pieces of a run are what runs on the example, and not the original nodes.
bool runs_in_pieces(const Analysis& analysis, const Module& module, const Inputs& example) {
  const TaskGraph sized = size_values(analysis, bind_examples(module, {{"forward", example}}).largest).graph;
  return std::ranges::none_of(sized.steps,
                              [&](const Step& step) { return sized.tasks[step.task].name.ends_with("@whole"); });
}

/// Adds the operators that it has cut to `covered`.
void check_chunks(const RuleCase& each, const std::string& code, const Sizes& sizes, std::mt19937& random,
                  std::set<std::string>& covered) {
  const Module module =
      script(std::string(kParts) + "def forward(self, x, y, z):\n  return " + code, {{"w", normal({8, 3})}});
  const auto whole = analyze_methods(module, {"forward"}).methods[0].program.graph;
  const Inputs example = draw_inputs(each, sizes, random);
  const std::vector<Plan::Chunking> runs = whole_runs(module, example, random());
  EXPECT_GE(runs.size(), each.cuts);
  for (const Plan::Chunking& run : runs) {
    SCOPED_TRACE(fmt::format("{} in pieces of {}", run.nodes.back().dims, run.length));
    Analysis analysis = analyze_methods(module, {"forward"});
    for (const Plan::Chunking::Member& member : run.nodes) {
      covered.emplace(member.node.substr(6, member.node.find('#') - 6));
    }
    shard::cut_as_planned(analysis, {.chunks = {run}});
    const auto cut = analysis.methods[0].program.graph;
    EXPECT_TRUE(runs_in_pieces(analysis, module, example));
    EXPECT_TRUE(same(result_of(whole, module, example), result_of(cut, module, example)));
    for (int call = 0; call < 4; ++call) {  // Other sizes, some of them 0 or 1, and then sizes that do not match.
      Sizes other = draw_sizes(random);
      for (auto& [letter, size] : other) {
        size = std::isupper(letter) != 0 ? sizes.at(letter) : random() % 6 == 0 ? size % 2 : size;
      }
      Inputs inputs = draw_inputs(each, other, random);
      if (call == 3) {
        const std::size_t kept = random() % 2;
        inputs[kept] = example[kept];
      }
      EXPECT_TRUE(same(result_of(whole, module, inputs), result_of(cut, module, inputs))) << describe_arguments(inputs);
    }
  }
}

TEST(ShardRules, EachCutOfEachOperatorEqualsTheWholeOnAnyShape) {
  const at::NoGradGuard no_grad;
  std::set<std::string> covered;
  for (const RuleCase& each : rule_cases()) {
    for (const unsigned seed : seeds(2)) {
      std::mt19937 random(seed + (1000 * each.code.size()));
      const Sizes sizes = draw_sizes(random);
      const std::string code = filled(each.code, sizes);
      SCOPED_TRACE(fmt::format("seed {}: {}", seed, code));
      EXPECT_NO_THROW(check_chunks(each, code, sizes, random, covered));
    }
  }
  for (const auto& [entry, operators] : shard::all_entries()) {
    for (const std::string_view name : operators) {  // Bags have only shards, and the next test.
      EXPECT_TRUE(covered.contains(std::string(name)) || name.find("embedding_bag") != std::string_view::npos)
          << name << " has no case";
    }
  }
}

void check_shards(const RuleCase& each, const std::string& code, Sizes sizes, std::mt19937& random) {
  const Inputs tensors = draw_inputs(each, sizes, random);
  const Module module = script("def forward(self, x):\n  return " + code, {{"y", tensors[1]}, {"z", tensors[2]}});
  const std::vector<Plan::Sharding> shardings = all_shardings(module, random());
  EXPECT_GE(shardings.size(), each.cuts);
  for (const Plan::Sharding& sharding : shardings) {
    SCOPED_TRACE(fmt::format("{} in {} along {}", sharding.weight, sharding.pieces, sharding.dim));
    const Plan plan = scattered_plan(module, {tensors[0]}, 3, random(), /*fuse=*/false, {.shards = {sharding}});
    Module split = cleave::apply(module, plan);
    sizes['a'] = sizes['b'] = 1 + static_cast<std::int64_t>(random() % 3);
    const at::Tensor other = draw_inputs(each, sizes, random)[0].toTensor();
    for (const at::Tensor& x : {tensors[0].toTensor(), other}) {
      const at::Tensor expected = module.get_method("forward")({x}).toTensor();
      const at::Tensor actual = split.forward({x}).toTensor();
      EXPECT_TRUE(same(expected, actual));
      EXPECT_TRUE(code.find("linear") != std::string::npos || x.is_floating_point() || at::equal(expected, actual));
    }
    for (const std::int64_t index : {-1, 5}) {
      if (!other.is_floating_point()) {
        EXPECT_ANY_THROW(split.forward({at::full_like(other, index)}));
      }
    }
  }
}

TEST(ShardRules, EachShardingOfEachOperatorEqualsTheWholeOnAnyShape) {
  // Here y and z are weights, and `cuts` counts the ways to shard them.
  const std::vector<RuleCase> cases{
      {"torch.linear(x, self.y, self.z)", "abC,OC,O", 2},
      {"torch.linear(x, self.y.to(6) * self.z)", "C,OC,O1", 2},
      {"torch.matmul(x, self.y.t())", "abC,OC", 2},
      {"torch.mm(x, self.y)", "aC,CO", 2},
      {"torch.bmm(x, self.y.transpose(1, 2))", "3aC,3OC", 2},
      {"torch.addmm(self.z, x, self.y, beta=2, alpha=3)", "aC,CO,O", 2},
      {"torch.addmm(self.z, x, self.y) / self.y.size(0)", "aC,CO,1", 2},
      {"torch.conv1d(x, self.y, self.z, [$S], [$R], [$D])", "Ch,OCK,O", 2},
      {"torch.conv2d(x, self.y, self.z, [$S], [$R], [$D])", "aChw,OCK3,O", 2},
      {"torch.conv_transpose2d(x, self.y, self.z, [$S], [$Q], [$E])", "aChw,COK3,O", 2},
      {"torch.embedding(self.y, x, 2)", "#ab,5O", 2},
      {"torch.embedding(self.y, x.int())", "#,5O", 2},
      {"torch.linear(torch.embedding(self.y, x), self.y)", "#ab,5O", 2},
      {"torch.embedding_bag(self.y, x, torch.tensor([0, 0, 3]), False, $Q)[0]", "#h,5O", 2},
      {"torch._embedding_bag(self.y, x, torch.tensor([0, 3, 9]), False, 0, False, x / 3, True, -1)[0]", "#9,5O", 1},
      {"torch._embedding_bag_forward_only(self.y, x, torch.tensor([0, 3]), False, 1, False, None, False, 2)[0]",
       "#h,5O", 1},
  };
  for (const RuleCase& each : cases) {
    for (const unsigned seed : seeds(2)) {
      std::mt19937 random(seed + (1000 * each.code.size()));
      const Sizes sizes = draw_sizes(random);
      const std::string code = filled(each.code, sizes);
      SCOPED_TRACE(fmt::format("seed {}: {}", seed, code));
      EXPECT_NO_THROW(check_shards(each, code, sizes, random));
    }
  }
}

}  // namespace
}  // namespace cleave::test
