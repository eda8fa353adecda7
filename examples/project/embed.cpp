// Splits an image model at start-up, and runs some requests through a pipeline.
//
// usage: embed MODEL.pt DEVICE MEMORY [DEVICE MEMORY]...

#include <ATen/ops/randn.h>
#include <cleave/cleave.h>

#include <future>
#include <iostream>
#include <string>
#include <vector>

namespace {

constexpr int kRequests = 8;

int run(const std::vector<std::string>& arguments) {
  cleave::Config config{.in_flight = 2};
  for (std::size_t i = 1; i + 1 < arguments.size(); i += 2) {
    config.devices.push_back(cleave::device(arguments[i], arguments[i + 1]));
  }
  torch::jit::Module model = cleave::load(arguments[0], c10::kCPU);
  const cleave::Plan plan = cleave::plan(model, {at::randn({1, 3, 224, 224})}, config);
  std::cout << plan;

  cleave::Pipeline pipeline(cleave::apply(model, plan));
  std::vector<std::pair<at::Tensor, std::future<c10::IValue>>> requests;
  for (int i = 0; i < kRequests; ++i) {
    const at::Tensor image = at::randn({1, 3, 224, 224});
    requests.emplace_back(image, pipeline.submit({image}));
  }
  int right = 0;
  for (auto& [image, answer] : requests) {
    right += answer.get().toTensor().allclose(model.forward({image}).toTensor(), 1e-3, 1e-4) ? 1 : 0;
  }
  std::cout << right << " of " << kRequests << " answers equal the original's\n";
  return right == kRequests ? 0 : 1;
}

}  // namespace

int main(int count, char** arguments) {
  if (count < 4 || count % 2 != 0) {
    std::cerr << "usage: embed MODEL.pt DEVICE MEMORY [DEVICE MEMORY]...\n";
    return 2;
  }
  try {
    return run({arguments + 1, arguments + count});
  } catch (const cleave::Error& error) {
    std::cerr << "error: " << error.what() << "\n";
  } catch (const std::exception& error) {
    std::cerr << "a request failed: " << error.what() << "\n";
  }
  return 1;
}
