// Times pruning and the dependency index on generated models of growing size.
//
// usage: pruning_bench [NODES...]

#include <ATen/ops/ones.h>
#include <cleave/cleave.h>
#include <fmt/format.h>
#include <torch/csrc/jit/api/function_impl.h>
#include <torch/csrc/jit/passes/dead_code_elimination.h>
#include <torch/csrc/jit/passes/inliner.h>

#include <algorithm>
#include <chrono>
#include <iostream>
#include <ranges>

namespace {

using torch::jit::Module;

constexpr int kBlocksInGroup = 10;

/// A residual block with a weight, a check, a branch and a write through a view.
Module make_block(const std::shared_ptr<torch::jit::CompilationUnit>& unit) {
  Module block("Block", unit, /*shouldMangle=*/true);
  block.register_parameter("weight", at::ones({4, 4}), /*is_buffer=*/false);
  block.define(R"(
def forward(self, x):
  assert x.dim() == 2
  y = torch.mm(x, self.weight)
  y[0].mul_(0.5)
  if y.size(0) > 2:
    y = torch.tanh(y)
  return torch.relu_(y + x)
)");
  return block;
}

Module make_chain(const Module& member, int count) {
  Module chain("Chain", member._ivalue()->compilation_unit(), /*shouldMangle=*/true);
  std::string source = "def forward(self, x):\n";
  for (int i = 0; i < count; ++i) {
    chain.register_module(fmt::format("m{}", i), member.deepcopy());
    source += fmt::format("  x = self.m{}.forward(x)\n", i);
  }
  chain.define(source + "  return x\n");
  return chain;
}

/// The least of three runs.
template <class Work>
double seconds(const Work& work) {
  double least = 1e30;
  for (int run = 0; run < 3; ++run) {
    const auto start = std::chrono::steady_clock::now();
    work();
    least = std::min(least, std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  }
  return least;
}

void measure(std::size_t wanted) {
  const Module group = make_chain(make_block(std::make_shared<torch::jit::CompilationUnit>()), kBlocksInGroup);
  const auto count_nodes = [](const Module& module) {
    const cleave::DependencyIndex index(module);
    std::size_t count = 0;
    for (torch::jit::Node* node : index.nodes()) {
      ++count;
      for (const auto& block : index.blocks(node)) {
        count += block.nodes().size();
      }
    }
    return count;
  };
  const int groups = std::max(2, static_cast<int>(wanted / count_nodes(group)));
  const Module model = make_chain(group, groups);
  const std::string middle = fmt::format("m{}", groups / 2);

  const double head = seconds([&] { cleave::prune(model, {middle}); });
  const double tail = seconds([&] { cleave::prune(model, {}, {middle}); });
  const double by_node = seconds([&] { cleave::prune(model, {middle + ".m0/aten::mm"}); });
  const double indexed = seconds([&] {
    cleave::DependencyIndex index(model);
    index.want({});
    const std::vector<torch::jit::Node*> nodes = index.nodes();
    for (torch::jit::Node* node : std::views::reverse(nodes)) {
      if (node->outputs().empty() || index.should_remove(node)) {  // The checks go too.
        index.remove(node);
      }
    }
  });
  const double peer = seconds([&] {
    const std::shared_ptr<torch::jit::Graph> graph = model.get_method("forward").graph()->copy();
    torch::jit::Inline(*graph);
    torch::jit::EliminateDeadCode(graph);
  });
  std::cout << fmt::format("| {} | {:.3f} | {:.3f} | {:.3f} | {:.3f} | {:.3f} |", count_nodes(model), head, tail,
                           by_node, indexed, peer)
            << '\n'
            << std::flush;
}

}  // namespace

int main(int argc, char** argv) try {
  std::vector<std::string> sizes(argv + 1, argv + argc);
  std::cout << "| nodes | head | tail | to a node | index, and remove all | LibTorch inlines and removes dead code |\n";
  for (const std::string& size : sizes.empty() ? std::vector<std::string>{"1000", "10000", "100000"} : sizes) {
    measure(std::stoul(size));
  }
  return 0;
} catch (const std::exception& error) {
  std::cerr << "error: " << error.what() << "\n";
  return 1;
}
