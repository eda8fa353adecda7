#include <ATen/ATen.h>
#include <fmt/ranges.h>

#include <random>

#include "helpers/random_program.h"
#include "kernels/arena.h"
#include "kernels/group.h"
#include "kernels/layouts.h"

namespace cleave::test {
namespace {

/// Seeded choices of sizes, and tensors in several layouts.
class Dice {
 public:
  explicit Dice(unsigned seed) : random_(seed) {}

  std::int64_t between(std::int64_t low, std::int64_t high) {
    return std::uniform_int_distribution(low, high)(random_);
  }
  bool toss() { return between(0, 1) == 1; }
  template <class T>
  T among(std::initializer_list<T> all) {
    return *std::next(all.begin(), between(0, std::ssize(all) - 1));
  }

  at::Tensor tensor(c10::IntArrayRef sizes) {
    return normal(sizes, static_cast<unsigned>(between(0, 1 << 20))).to(dtype);
  }
  /// With gaps between its rows, or with its last two dimensions swapped in memory.
  at::Tensor strided(c10::IntArrayRef sizes) {
    const at::Tensor dense = tensor(sizes);
    const std::int64_t form = dense.dim() < 2 ? 0 : between(0, 3);
    if (form == 1) {
      return at::cat({dense, dense}, -1).narrow(-1, 0, sizes.back());
    }
    return form == 2 ? dense.mT().contiguous().mT() : dense;
  }
  at::Tensor images(c10::IntArrayRef sizes) {
    return tensor(sizes).clone(toss() ? at::MemoryFormat::ChannelsLast : at::MemoryFormat::Contiguous);
  }

  c10::ScalarType dtype = at::kFloat;

 private:
  std::mt19937 random_;
};

/// Returns whether the kernels took the arguments. The oracle is ATen: in float64 for the values, and as it is called
/// for the dtypes and the strides.
bool expect_layer_as_in_aten(const std::string& text, const Tensors& tensors) {
  SCOPED_TRACE(fmt::format("{} on {}", text,
                           fmt::join(c10::fmap(tensors,
                                               [](const at::Tensor& each) {
                                                 return c10::str(each.toString(), each.sizes(), each.strides());
                                               }),
                                     " ")));
  const FusedKernel kernel(Recipe::parse("1;aten::" + text));
  Arguments wide;
  for (const at::Tensor& tensor : tensors) {
    wide.tensors.push_back(tensor.is_floating_point() ? tensor.to(at::kDouble) : tensor);
  }
  bool is_taken = false;
  for (const Machine* machine : available_machines()) {
    Arguments given{tensors};
    const std::optional<Tensors> actual = kernel.run_fused(given, *machine);
    if (!actual) {
      continue;
    }
    is_taken = true;
    const Tensors forms = kernel.run_original({tensors});
    const Tensors values = kernel.run_original(wide);
    for (std::size_t i = 0; i < forms.size(); ++i) {
      const at::Tensor& own = (*actual)[i];
      EXPECT_EQ(own.scalar_type(), forms[i].scalar_type());
      EXPECT_EQ(own.sizes(), forms[i].sizes());
      EXPECT_EQ(own.squeeze().strides(), forms[i].squeeze().strides());
      const double largest = std::max(values[i].nan_to_num().abs().max().item<double>(), 1.0);
      const double tolerance = (own.scalar_type() == at::kFloat ? 2e-5 : 3e-2) * largest;
      EXPECT_TRUE(at::allclose(own.to(at::kDouble), values[i], 0, tolerance, /*equal_nan=*/true))
          << machine->name << " is off by " << (own - values[i]).abs().max().item();
    }
  }
  return is_taken;
}

/// Runs seeded cases, a fifth of them in bfloat16. The kernels must take most.
void for_random_layers(unsigned count, const std::function<bool(Dice&)>& run_case) {
  if (best_machine().routines == nullptr) {
    GTEST_SKIP() << "this processor has no layers";
  }
  std::size_t taken = 0;
  std::size_t all = 0;
  for (const unsigned seed : seeds(count)) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    Dice dice(seed);
    dice.dtype = seed % 5 == 0 ? at::kBFloat16 : at::kFloat;
    taken += run_case(dice) ? 1 : 0;
    ++all;
  }
  EXPECT_GT(2 * taken, all);
}

/// Ends a recipe whose latest result is s<last> with a random chain. `other` is a tensor of that result's shape.
std::string with_chain(Dice& dice, std::string text, int last, Tensors& tensors, const at::Tensor& other) {
  const std::string sums = fmt::format("s{}", last);
  const std::int64_t form = dice.between(0, 6);
  const std::array<std::string, 7> first{"",
                                         "relu_ " + sums,
                                         "hardtanh " + sums + " 0 6",
                                         "gelu " + sums + " wnone",
                                         "hardswish_ " + sums,
                                         fmt::format("add_.Tensor {} t{} 1", sums, tensors.size()),
                                         fmt::format("mul.Tensor t{} {}", tensors.size(), sums)};
  if (form > 0) {
    text += ";aten::" + first.at(form);
    ++last;
  }
  if (form >= 5) {
    tensors.push_back(form == 5 ? other : other.narrow(-1, 0, 1));
    text += fmt::format(";aten::relu s{}", last++);
  }
  return fmt::format("{};return s{}", text, last);
}

std::string with_batch_norm(Dice& dice, const std::string& input, Tensors& tensors, std::int64_t channels) {
  const std::size_t first = tensors.size();
  tensors.append(
      {dice.tensor({channels}), dice.tensor({channels}), dice.tensor({channels}), dice.tensor({channels}).abs() + 0.5});
  return fmt::format("batch_norm {} t{} t{} t{} t{} False d0.1 d1e-05 True", input, first, first + 1, first + 2,
                     first + 3);
}

/// Adds a random batch norm and chain to a convolution whose result is `like`.
bool expect_convolution_as_in_aten(Dice& dice, std::string text, Tensors tensors, const at::Tensor& like) {
  const bool has_norm = dice.toss();
  text += has_norm ? ";aten::" + with_batch_norm(dice, "s0", tensors, like.size(1)) : "";
  text = with_chain(dice, text, has_norm ? 1 : 0, tensors, like.flip(1));
  return expect_layer_as_in_aten(text, tensors);
}

TEST(Layers, ProductsWithWeightsEqualATens) {
  for_random_layers(300, [](Dice& dice) {
    const std::int64_t depth = dice.toss() ? dice.between(1, 70) : dice.between(760, 1600);
    const std::int64_t columns = dice.between(0, 9) == 0 ? dice.between(760, 900) : dice.between(1, 140);
    const std::int64_t rows = dice.toss() ? dice.between(1, 8) : dice.between(1, 120);
    const std::int64_t form = dice.between(0, 2);
    std::vector<std::int64_t> sizes =
        form == 1 ? std::vector{rows, depth} : std::vector{dice.between(1, 2), rows, depth};
    Tensors tensors{
        dice.strided(sizes),
        (form == 0 ? dice.strided({columns, depth}) : dice.strided({depth, columns})).div_(std::sqrt(depth)),
        dice.tensor({columns})};
    sizes.back() = columns;
    const std::array<std::string, 3> heads{"linear t0 t1 t2", "addmm t2 t0 t1 1 1", "matmul t0 t1"};
    tensors.resize(form == 2 ? 2 : 3);
    const std::string text = with_chain(dice, heads.at(form), 0, tensors, dice.tensor(sizes));
    return expect_layer_as_in_aten(text, tensors);
  });
}

TEST(Layers, ConvolutionsEqualATens) {
  for_random_layers(500, [](Dice& dice) {
    const std::int64_t form = dice.between(0, 3);  // Winograd's, depthwise, grouped, or any.
    const bool is_square = dice.between(0, 2) > 0;
    const auto pair = [&](std::int64_t low, std::int64_t high) {
      const std::int64_t first = dice.between(low, high);
      return std::array{first, is_square ? first : dice.between(low, high)};
    };
    const auto size = form == 0 ? pair(3, 3) : pair(1, 7);
    const auto stride = pair(1, form == 0 ? 1 : 2 + dice.between(0, 1));
    const auto dilation = pair(1, form == 0 || dice.toss() ? 1 : 2);
    const auto padding = pair(0, 3);
    const std::int64_t groups = std::array<std::int64_t, 4>{1, dice.between(2, 40), dice.between(2, 3), 1}.at(form);
    const std::int64_t fewest = form == 0 ? dice.among<std::int64_t>({16, 16, 16, 16, 16, 16, 16, 257}) : 1;
    const std::int64_t channels = form == 1 ? 1 : dice.between(fewest, fewest + 24);
    const std::int64_t columns = groups * (form == 1 ? 1 : dice.between(fewest, fewest + 70));
    const auto extent = [&](int axis) {
      return (dilation.at(axis) * (size.at(axis) - 1)) + dice.between(1, fewest > 16 ? 6 : 24);
    };
    const Tensors tensors{
        dice.images({dice.between(1, 3), channels * groups, extent(0), extent(1)}),
        dice.tensor({columns, channels, size[0], size[1]}).div_(std::sqrt(channels * size[0] * size[1])),
        dice.tensor({columns})};
    const at::Tensor like = at::conv2d(tensors[0], tensors[1], {}, stride, padding, dilation, groups);
    const std::string text = fmt::format("conv2d t0 t1 t2 [{}] [{}] [{}] {}", fmt::join(stride, ","),
                                         fmt::join(padding, ","), fmt::join(dilation, ","), groups);
    return expect_convolution_as_in_aten(dice, text, tensors, like);
  });
}

TEST(Layers, ConvolutionsOfOtherFormsEqualATens) {
  for_random_layers(500, [](Dice& dice) {
    const std::int64_t rank = dice.between(1, 3);
    const std::int64_t form =
        dice.between(0, rank == 3 ? 1 : 3);  // Plain, with a word for its padding, or either transposed one.
    const auto each = [&](std::int64_t low, std::int64_t high) {
      std::vector<std::int64_t> all(rank);
      std::ranges::generate(all, [&] { return dice.between(low, high); });
      return all;
    };
    const std::vector<std::int64_t> stride = each(1, form == 1 ? 1 : 3);
    const std::vector<std::int64_t> extra = each(0, std::ranges::min(stride) - 1);
    const std::int64_t groups = form < 2 && rank < 3 ? dice.among({1, 1, 2, 24}) : 1;
    const std::int64_t channels = groups == 24 ? 1 : dice.among({1, 3, 20, rank == 3 ? 9 : 130});
    const std::int64_t columns = groups * (groups == 24 ? 1 : dice.between(1, 40));
    std::vector<std::int64_t> input = each(9, std::array{200, 14, 10}.at(rank - 1));
    std::vector<std::int64_t> weight = each(1, 5);
    input.insert(input.begin(), {dice.between(1, 3), channels * groups});
    weight.insert(weight.begin(), {form < 2 ? columns : channels, form < 2 ? channels : columns});
    const Tensors tensors{rank == 2 ? dice.images(input) : dice.strided(input), dice.tensor(weight).div_(channels),
                          dice.tensor({columns})};
    const auto list = [](const std::vector<std::int64_t>& all) { return fmt::format("[{}]", fmt::join(all, ",")); };
    const std::string start = "t0 t1 t2 " + list(stride);
    const std::string padding = list(each(0, 3));
    const std::string dilation = list(each(1, 2));
    const std::string text =
        std::array{
            fmt::format("conv{}d {} {} {} {}", rank, start, padding, dilation, groups),
            fmt::format("_convolution_mode {} {} {} {}", start, dice.toss() ? "wsame" : "wvalid", dilation, groups),
            fmt::format("conv_transpose{} {} {} {} 1 {}", rank == 1 ? "1d" : "2d.input", start, padding, list(extra),
                        dilation),
            fmt::format("convolution {} {} {} True {} 1", start, padding, dilation, list(extra))}
            .at(form);
    const at::Tensor like = FusedKernel(Recipe::parse("1;aten::" + text + ";return s0")).run_original({tensors})[0];
    return expect_convolution_as_in_aten(dice, text, tensors, like);
  });
}

TEST(Layers, EncoderLayersEqualATens) {
  for_random_layers(40, [](Dice& dice) {
    const std::int64_t heads = dice.between(1, 4);
    const std::int64_t width = heads * dice.between(4, 20);
    const std::int64_t inner = dice.between(1, 90);
    Tensors tensors{dice.strided({dice.between(1, 3), dice.between(1, 40), width})};
    for (const std::vector<std::int64_t>& sizes : std::initializer_list<std::vector<std::int64_t>>{
             {3 * width, width}, {width, width}, {width}, {width}, {inner, width}, {width, inner}}) {
      tensors.append({dice.tensor(sizes).div_(sizes.size() == 1 ? 1 : std::sqrt(sizes[1])), dice.tensor({sizes[0]})});
    }
    const auto flag = [&] { return dice.toss() ? "True" : "False"; };
    return expect_layer_as_in_aten(fmt::format("_transformer_encoder_layer_fwd t0 {} {} t1 t2 t3 t4 {} {} d0.001 t5 t6 "
                                               "t7 t8 t9 t10 t11 t12 None None;return s0",
                                               width, heads, flag(), flag()),
                                   tensors);
  });
}

TEST(Layers, PoolingNormsAndConcatenationOfImagesEqualATens) {
  for_random_layers(300, [](Dice& dice) {
    const std::int64_t size = dice.between(1, 4);
    const std::int64_t channels = dice.between(2, 80);
    Tensors tensors{dice.tensor({dice.between(1, 2), channels, dice.between(size + 1, 12), dice.between(size, 12)})
                        .clone(at::MemoryFormat::ChannelsLast)};
    const std::string window =
        fmt::format("t0 [{}] [{},{}] [{}]", size, dice.between(1, 3), dice.between(1, 3), dice.between(0, size / 2));
    const auto flag = [&] { return dice.toss() ? "True" : "False"; };
    switch (dice.between(0, 5)) {
      case 0:
        tensors[0][0][1][1][0] = std::nan("");
        return expect_layer_as_in_aten(fmt::format("max_pool2d {} [1,1] {};return s0", window, flag()), tensors);
      case 1:
        return expect_layer_as_in_aten(fmt::format("avg_pool2d {} {} {} None;return s0", window, flag(), flag()),
                                       tensors);
      case 2:
        return expect_layer_as_in_aten("adaptive_avg_pool2d t0 [1,1];return s0", tensors);
      case 3:
        return expect_layer_as_in_aten(fmt::format("mean.dim t0 [-1,2] {} None;return s0", flag()), tensors);
      case 4:
        tensors.push_back(at::cat({tensors[0], tensors[0].neg()}, 1));
        return expect_layer_as_in_aten("cat (t1,t0,t1) 1;return s0", tensors);
      default:
        const std::string norm = with_batch_norm(dice, "t0", tensors, channels);
        const std::string text = with_chain(dice, norm, 0, tensors, tensors[0].flip(1));
        return expect_layer_as_in_aten(text, tensors);
    }
  });
}

TEST(Layers, RmsNormAndSoftmaxEqualATens) {
  for_random_layers(150, [](Dice& dice) {
    const std::int64_t columns = dice.between(1, 300);
    Tensors tensors{dice.tensor({dice.between(1, 3), dice.between(1, 40), columns}).mul_(8), dice.tensor({columns})};
    const std::int64_t form = dice.between(0, 2);
    if (form == 0) {
      return expect_layer_as_in_aten(fmt::format("rms_norm t0 [{}] t1 d1e-06;return s0", columns), tensors);
    }
    if (form == 1) {
      return expect_layer_as_in_aten(
          "pow.Tensor_Scalar t0 2;aten::mean.dim s0 [-1] True None;aten::add.Scalar s1 d1e-06 1;aten::rsqrt s2;"
          "aten::mul.Tensor t0 s3;aten::mul.Tensor t1 s4;return s5",
          tensors);
    }
    tensors.pop_back();
    tensors[0].masked_fill_(tensors[0] < -6, -std::numeric_limits<double>::infinity());
    const std::string text = with_chain(dice, "softmax.int t0 -1 None", 0, tensors, dice.tensor(tensors[0].sizes()));
    return expect_layer_as_in_aten(text, tensors);
  });
}

TEST(Layers, AttentionEqualsATens) {
  for_random_layers(300, [](Dice& dice) {
    const std::int64_t batch = dice.between(1, 2);
    const std::int64_t shared = dice.between(1, 3);
    const std::int64_t heads = shared * dice.between(1, 2);
    const std::int64_t length = dice.toss() ? dice.between(1, 5) : dice.between(1, 160);
    const std::int64_t keys = dice.between(0, 9) == 0 ? dice.between(770, 900) : dice.between(1, 150);
    const std::int64_t width = dice.between(1, 72);
    const auto by_heads = [&](std::int64_t count, std::int64_t rows) {
      return dice.toss() ? dice.tensor({batch, count, rows, width})
                         : dice.tensor({batch, rows, count, 2 * width}).narrow(3, 0, width).transpose(1, 2);
    };
    const at::Tensor mask = dice.tensor({dice.toss() ? batch : 1, dice.toss() ? heads : 1, length, keys});
    const std::int64_t form = dice.between(0, 6);
    if (form == 4) {
      Tensors tensors{by_heads(heads, length), dice.strided({batch, heads, width, keys})};
      const std::string text = with_chain(dice, "matmul t0 t1", 0, tensors, mask.expand({batch, heads, length, keys}));
      return expect_layer_as_in_aten(text, tensors);
    }
    if (form > 4) {
      return expect_layer_as_in_aten(
          fmt::format("matmul t0 t1;aten::div.Scalar s0 d8;aten::{};aten::softmax.int s2 -1 None;aten::dropout s3 d0.1 "
                      "False;aten::matmul s4 t3;return s5",
                      form == 5 ? "add.Tensor s1 t2 1" : "masked_fill.Scalar s1 t2 d-inf"),
          {by_heads(heads, length), by_heads(heads, keys).mT(), form == 5 ? mask : mask > 0.5,
           dice.strided({batch, heads, keys, dice.between(1, 40)})});
    }
    Tensors tensors{by_heads(heads, length), by_heads(shared, keys), by_heads(shared, keys),
                    form == 2 ? mask : mask > 0};
    tensors.resize(form >= 2 ? 4 : 3);
    return expect_layer_as_in_aten(
        fmt::format("scaled_dot_product_attention t0 t1 t2 {} d0 {} {} True;return s0", form >= 2 ? "t3" : "None",
                    form == 1 ? "True" : "False", dice.toss() ? "None" : "d0.1"),
        tensors);
  });
}

TEST(Layers, MultiHeadAttentionAndRecurrentLayersEqualATens) {
  for_random_layers(120, [](Dice& dice) {
    const std::int64_t heads = dice.between(1, 4);
    const std::int64_t width = heads * dice.between(1, 20);
    const std::int64_t batch = dice.between(1, 7);
    const auto weight = [&](std::int64_t columns, std::int64_t depth) {
      return dice.tensor({columns, depth}).div_(std::sqrt(depth));
    };
    if (dice.toss()) {
      return expect_layer_as_in_aten(
          fmt::format("_native_multi_head_attention*2 t0 t0 t0 {} {} t1 t2 t3 t4 None False True None;return s0", width,
                      heads),
          {dice.tensor({batch, dice.between(1, 90), width}), weight(3 * width, width), dice.tensor({3 * width}),
           weight(width, width), dice.tensor({width})});
    }
    const bool is_lstm = dice.toss();
    const std::int64_t gates = (is_lstm ? 4 : 3) * width;
    const std::int64_t layers = dice.between(1, 2);
    const std::int64_t directions = dice.between(1, 2);
    const bool has_biases = dice.toss();
    const bool is_batch_first = dice.toss();
    const at::Tensor input = dice.tensor({dice.between(1, 9), batch, 13});
    Tensors tensors{is_batch_first ? input.transpose(0, 1).contiguous() : input,
                    dice.tensor({layers * directions, batch, width}), dice.tensor({layers * directions, batch, width})};
    for (std::int64_t pass = 0; pass < layers * directions; ++pass) {
      tensors.append({weight(gates, pass < directions ? 13 : directions * width), weight(gates, width)});
      if (has_biases) {
        tensors.append({dice.tensor({gates}), dice.tensor({gates})});
      }
    }
    std::vector<std::size_t> weights(tensors.size() - 3);
    std::iota(weights.begin(), weights.end(), 3);
    const auto word = [](bool flag) { return flag ? "True" : "False"; };
    return expect_layer_as_in_aten(
        fmt::format("{} (t{}) {} {} d0 False {} {};return s0 s1{}",
                    is_lstm ? "lstm.input*3 t0 (t1,t2)" : "gru.input*2 t0 t1", fmt::join(weights, ",t"),
                    word(has_biases), layers, word(directions == 2), word(is_batch_first), is_lstm ? " s2" : ""),
        tensors);
  });
}

TEST(Layers, BagsOfEmbeddingsEqualATens) {
  if (best_machine().routines == nullptr) {
    GTEST_SKIP() << "this processor has no layers";
  }
  for (const unsigned seed : seeds(100)) {
    Dice dice(seed);
    const auto indices = [&, dtype = dice.among({at::kInt, at::kLong})](const std::vector<std::int64_t>& all) {
      return at::tensor(all, at::kLong).to(dtype);
    };
    std::vector<std::int64_t> rows;
    std::vector<std::int64_t> starts;
    for (std::int64_t bags = dice.between(1, 6); bags > 0; --bags) {
      starts.push_back(std::ssize(rows));
      std::generate_n(std::back_inserter(rows), dice.between(bags == 3 ? 1 : 0, 4),
                      [&] { return dice.between(0, 19); });
    }
    const bool has_last_end = dice.toss();
    if (has_last_end) {
      starts.push_back(std::ssize(rows));
    }
    const Tensors tensors{dice.tensor({20, 80}).narrow(1, 0, dice.between(1, 80)), indices(rows), indices(starts)};
    const std::string text = fmt::format("embedding_bag.padding_idx*4 t0 t1 t2 False {} False None {} None;return s0",
                                         dice.between(0, 1), has_last_end ? "True" : "False");
    EXPECT_TRUE(expect_layer_as_in_aten(text, tensors)) << "seed " << seed;
  }
}

TEST(Layers, WhatATenRefusesIsLeftToIt) {
  const std::string bags = "embedding_bag*4 t0 t1 t2 False 0 False None False;return s0";
  const at::Tensor images = normal({1, 4, 5, 5});
  const std::vector<std::pair<std::string, Tensors>> cases{
      {"linear t0 t1 None;return s0", {normal({3, 4}), normal({2, 5})}},
      {"linear t0 t1 t2;return s0", {normal({3, 4}), normal({2, 4}), normal({3})}},
      {"linear t0 t1 None;return s0", {normal({3, 4}), normal({2, 4}).to(at::kBFloat16)}},
      {"linear t0 t1 None;aten::add_.Tensor t2 s0 1;return s1", {normal({3, 4}), normal({2, 4}), normal({2})}},
      {"linear t0 t1 None;aten::add.Tensor s0 t2 1;return s1", {normal({3, 4}), normal({2, 4}), normal({3})}},
      {"conv2d t0 t1 None [1] [0] [1] 1;return s0", {images, normal({2, 3, 1, 1})}},
      {"conv2d t0 t1 None [1] [0] [1] 1;return s0", {images, normal({2, 4, 7, 7})}},
      {"conv2d t0 t1 None [0] [0] [1] 1;return s0", {images, normal({2, 4, 1, 1})}},
      {"conv2d.padding t0 t1 None [2] wsame [1] 1;return s0", {images, normal({2, 4, 3, 3})}},
      {"conv1d t0 t1 None [1] [0] [1] 1;return s0", {images, normal({2, 4, 1, 1})}},
      {"conv_transpose2d.input t0 t1 None [2] [0] [2] 1 [1];return s0", {images, normal({4, 2, 2, 2})}},
      {"conv_transpose2d.input t0 t1 None [1] [4] [0] 1 [1];return s0", {images, normal({4, 2, 2, 2})}},
      {"max_pool2d t0 [2] [] [2] [1] False;return s0", {images.clone(at::MemoryFormat::ChannelsLast)}},
      {bags, {normal({3, 4}), at::tensor({1, 3}), at::tensor({0})}},
      {bags, {normal({3, 4}), at::tensor({1, -1}), at::tensor({0})}},
      {bags, {normal({3, 4}), at::tensor({1, 2}), at::tensor({1})}},
      {bags, {normal({3, 4}), at::tensor({1, 2}), at::tensor({0, 3})}},
      {"matmul t0 t1;return s0", {images, normal({1, 4, 4, 5})}},
      {"scaled_dot_product_attention t0 t1 t1 None d0 False None False;return s0", {images, normal({1, 2, 5, 5})}},
  };
  for (const auto& [text, tensors] : cases) {
    EXPECT_THROW(FusedKernel(Recipe::parse("1;aten::" + text))({tensors}), c10::Error) << text;
  }
}

TEST(Layers, OnlyAGroupThatPassesImagesOnReturnsThemTurned) {
  if (best_machine().routines == nullptr) {
    GTEST_SKIP() << "this processor has no layers";
  }
  const auto run = [](const std::string& text, const Tensors& tensors) {
    return FusedKernel(Recipe::parse("1;aten::" + text))({tensors})[0];
  };
  const Tensors tensors{normal({2, 3, 6, 6}), normal({8, 3, 1, 1})};
  const at::Tensor expected = at::conv2d(tensors[0], tensors[1]);
  const at::Tensor turned = run("conv2d t0 t1 None [1] [0] [1] 1;pass s0", tensors);
  EXPECT_TRUE(is_turned(turned) && turned.is_contiguous(at::MemoryFormat::ChannelsLast));
  EXPECT_TRUE(is_turned(run("relu t0;pass s0", {turned})));
  for (const char* text : {"relu t0;return s0", "cat (t0,t0) 0;return s0",
                           "max_pool2d t0 [2] [] [0] [1] False;return s0", "softmax.int t0 1 None;return s0"}) {
    const at::Tensor result = run(text, {turned});
    EXPECT_TRUE(!is_turned(result) && result.strides() == run(text, {expected}).strides() &&
                result.allclose(run(text, {expected}), 1e-5, 1e-5))
        << text;
  }
}

TEST(Arena, BlocksNeverOverlapAndFreedOnesJoinAgain) {
  std::mt19937 random(seeds(1).front());
  constexpr std::size_t kLarge = std::size_t{200} << 20;
  std::vector<std::pair<c10::DataPtr, std::size_t>> blocks(40);
  for (int round = 0; round < 2000; ++round) {
    const std::size_t bytes = (64 << 10) + (random() % (1 << 20));
    c10::DataPtr block = allocate_in_arena(bytes);
    ASSERT_TRUE(block);
    const auto start = reinterpret_cast<std::uintptr_t>(block.get());
    for (const auto& [other, size] : blocks) {
      const auto other_start = reinterpret_cast<std::uintptr_t>(other.get());
      ASSERT_TRUE(start + bytes <= other_start || other_start + size <= start);
    }
    blocks[random() % blocks.size()] = {std::move(block), bytes};
  }
  blocks.clear();
  const c10::DataPtr large = allocate_in_arena(kLarge);
  EXPECT_TRUE(large && !allocate_in_arena(kLarge));
}

}  // namespace
}  // namespace cleave::test
