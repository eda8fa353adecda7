// Saves a ResNet-18 with seeded random weights as a TorchScript file. It needs no Python, so the demo runs anywhere.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/randn.h>
#include <torch/csrc/jit/api/module.h>

#include <cmath>
#include <iostream>
#include <string>

namespace {

using torch::jit::Module;

class Builder {
 public:
  Module resnet18() {
    Module net = make("ResNet");
    net.register_module("stem", convolution(3, 64, 7, 2));
    std::string source =
        "def forward(self, x: Tensor):\n  x = torch.max_pool2d(torch.relu_(self.stem.forward(x)), 3, 2, 1)\n";
    std::int64_t channels = 64;
    for (int i = 0; i < 8; ++i) {
      const std::string name = "block" + std::to_string(i + 1);
      const std::int64_t stride = i > 0 && i % 2 == 0 ? 2 : 1;
      net.register_module(name, block(channels, channels * stride, stride));
      channels *= stride;
      source += "  x = self." + name + ".forward(x)\n";
    }
    Module head = make("Head");
    head.register_parameter("weight", weights({1000, channels}), false);
    head.register_parameter("bias", weights({1000}), false);
    head.define("def forward(self, x: Tensor):\n  return torch.linear(x.mean([2, 3]), self.weight, self.bias)\n");
    net.register_module("head", head);
    net.define(source + "  return self.head.forward(x)\n");
    return net;
  }

 private:
  Module block(std::int64_t in, std::int64_t out, std::int64_t stride) {
    Module block = make("Block");
    block.register_module("conv1", convolution(in, out, 3, stride));
    block.register_module("conv2", convolution(out, out, 3, 1));
    if (stride > 1) {
      block.register_module("downsample", convolution(in, out, 1, stride));
    }
    block.define(
        std::string("def forward(self, x: Tensor):\n  y = self.conv2.forward(torch.relu_(self.conv1.forward(x)))\n") +
        (stride > 1 ? "  y += self.downsample.forward(x)\n" : "  y += x\n") + "  return torch.relu_(y)\n");
    return block;
  }

  /// A convolution and its batch norm.
  Module convolution(std::int64_t in, std::int64_t out, std::int64_t size, std::int64_t stride) {
    Module layer = make("Convolution");
    layer.register_attribute("stride", c10::IntType::get(), stride);
    layer.register_attribute("padding", c10::IntType::get(), size / 2);
    layer.register_parameter("weight", weights({out, in, size, size}), false);
    layer.register_parameter("scale", at::ones({out}), false);
    layer.register_parameter("shift", weights({out}), false);
    layer.register_buffer("mean", weights({out}));
    layer.register_buffer("variance", at::ones({out}));
    layer.define(R"(
def forward(self, x: Tensor):
  y = torch.conv2d(x, self.weight, None, self.stride, self.padding)
  return torch.batch_norm(y, self.scale, self.shift, self.mean, self.variance, False, 0.1, 1e-5, True)
)");
    return layer;
  }

  at::Tensor weights(c10::IntArrayRef sizes) {
    const at::Tensor values = at::randn(sizes, generator_);
    return values.div_(sizes.size() == 1 ? 10.0 : std::sqrt(values[0].numel()));
  }

  Module make(const std::string& name) {
    Module module("__torch__." + name, unit_, /*shouldMangle=*/true);
    module.register_attribute("training", c10::BoolType::get(), false);
    return module;
  }

  std::shared_ptr<torch::jit::CompilationUnit> unit_ = std::make_shared<torch::jit::CompilationUnit>();
  at::Generator generator_ = at::detail::createCPUGenerator(0);
};

}  // namespace

int main(int count, char** arguments) try {
  if (count != 2) {
    std::cerr << "usage: make_resnet FILE\n";
    return 2;
  }
  Builder().resnet18().save(arguments[1]);
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << "\n";
  return 1;
}
