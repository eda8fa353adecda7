// A LibTorch program that knows nothing of Cleave. Preload the library to split its model:
//
//   LD_PRELOAD=libcleave.so CLEAVE_CONFIG=examples/pass.json plain_program resnet18.pt

#include <ATen/DeviceAccelerator.h>
#include <ATen/core/grad_mode.h>
#include <ATen/ops/linspace.h>
#include <torch/csrc/jit/serialization/import.h>

#include <iomanip>
#include <iostream>

int main(int count, char** arguments) try {
  if (count != 2) {
    std::cerr << "usage: plain_program MODEL.pt\n";
    return 2;
  }
  const at::NoGradGuard no_grad;
  torch::jit::Module model = torch::jit::load(arguments[1]);
  for (int call = 1; call <= 4; ++call) {
    const at::Tensor image = at::linspace(0, 1000 * call, 3 * 224 * 224).sin().view({1, 3, 224, 224});
    std::cout << "result " << std::setprecision(9) << model.forward({image}).toTensor().norm().item<double>() << "\n";
  }
  for (c10::DeviceIndex index = 0; index < at::accelerator::deviceCount(); ++index) {
    if (const std::int64_t peak = at::accelerator::getDeviceStats(index).allocated_bytes[0].peak; peak > 0) {
      std::cout << "accelerator " << static_cast<int>(index) << " held " << peak << "\n";
    }
  }
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << "\n";
  return 1;
}
