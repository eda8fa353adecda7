#include "sim/backend.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/DeviceGuard.h>
#include <cleave/sim.h>
#include <torch/library.h>

#include <cstring>
#include <mutex>
#include <string_view>
#include <utility>
#include <vector>

#include "sim/allocator.h"

namespace cleave::sim {
namespace {

constexpr c10::DeviceType kSim = c10::DeviceType::PrivateUse1;
constexpr c10::DispatchKeySet kSimKeys(c10::DispatchKey::PrivateUse1);

class Hooks final : public at::PrivateUse1HooksInterface {
 public:
  [[nodiscard]] bool isBuilt() const override { return true; }
  [[nodiscard]] bool isAvailable() const override { return true; }
  [[nodiscard]] bool hasPrimaryContext(c10::DeviceIndex /*device*/) const override { return true; }
  [[nodiscard]] c10::DeviceIndex deviceCount() const override { return kDeviceCount; }
  [[nodiscard]] c10::Allocator* getPinnedMemoryAllocator() const override { return c10::GetAllocator(c10::kCPU); }

  [[nodiscard]] const at::Generator& getDefaultGenerator(c10::DeviceIndex device) const override {
    return generator(device < 0 ? current_device() : device);
  }

  void resizePrivateUse1Bytes(const c10::Storage& storage, std::size_t bytes) const override {
    const c10::DeviceGuard guard(storage.device());
    c10::DataPtr data = allocator()->allocate(bytes);
    current_queue(storage.device().index()).finish();
    if (const std::size_t kept = std::min(bytes, storage.nbytes()); kept > 0) {
      std::memcpy(data.get(), storage.data(), kept);
    }
    storage.set_data_ptr_noswap(std::move(data));
    storage.set_nbytes(bytes);
  }
};

at::Tensor empty(c10::IntArrayRef size, std::optional<at::ScalarType> dtype, std::optional<at::Layout> /*layout*/,
                 std::optional<at::Device> device, std::optional<bool> /*pinned*/,
                 std::optional<at::MemoryFormat> format) {
  const c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(size, allocator(), kSimKeys, c10::dtype_or_default(dtype), format);
}

at::Tensor empty_strided(c10::IntArrayRef size, c10::IntArrayRef stride, std::optional<at::ScalarType> dtype,
                         std::optional<at::Layout> /*layout*/, std::optional<at::Device> device,
                         std::optional<bool> /*pinned*/) {
  const c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_strided_generic(size, stride, allocator(), kSimKeys, c10::dtype_or_default(dtype));
}

/// Lets `parameter.data = tensor` cross to and from the host, as it does for CUDA. A module's `to` relies on it.
bool can_take_over(const at::Tensor& self, const at::Tensor& from) {
  const auto is_dense = [](const at::Tensor& tensor) {
    return tensor.layout() == c10::kStrided && !tensor.is_quantized() && !tensor.is_nested() && !tensor.is_meta();
  };
  return is_dense(self) && is_dense(from);
}

/// Whether to force the CPU kernel: on a new backend, LibTorch would decompose the operator and round differently.
bool needs_the_cpu_kernel(const c10::OperatorHandle& op) {
  for (const std::string_view name :
       {"aten::convolution", "aten::_convolution", "aten::convolution_backward", "aten::scaled_dot_product_attention",
        "aten::lstm", "aten::gru", "aten::lstm_cell", "aten::gru_cell"}) {
    if (op.operator_name().name == name) {
      return op.operator_name().overload_name != "out";
    }
  }
  return op.hasKernelForDispatchKey(c10::DispatchKey::CPU) &&
         (op.hasKernelForDispatchKey(c10::DispatchKey::CompositeExplicitAutograd) ||
          op.hasKernelForDispatchKey(c10::DispatchKey::CompositeExplicitAutogradNonFunctional));
}

bool register_backend() {
  TORCH_CHECK(!at::isPrivateUse1HooksRegistered(), "the simulated devices need PyTorch's one slot for an extra ",
              "backend, and '", c10::get_privateuse1_backend(), "' has it; use them in a process without that backend");
  c10::register_privateuse1_backend("sim");
  c10::SetAllocator(kSim, allocator());
  at::RegisterPrivateUse1HooksInterface(new Hooks());
  return true;
}

// NOLINTNEXTLINE(bugprone-throwing-static-initialization): loading the library is what registers the devices.
[[maybe_unused]] const bool kRegistered = register_backend();

}  // namespace

const at::Generator& generator(std::int64_t device) {
  static const auto* const generators = [] {
    auto* all = new std::vector<at::Generator>();
    for (int index = 0; index < kDeviceCount; ++index) {
      all->push_back(at::detail::createCPUGenerator(c10::default_rng_seed_val));
    }
    return all;
  }();
  check_index(device);
  return (*generators)[device];
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_host>());
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("copy_", copy);
  library.impl("record_stream",
               [](at::Tensor& self, c10::Stream stream) { record_stream(self.storage().data_ptr(), stream); });
  library.impl("_has_compatible_shallow_copy_type", can_take_over);
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const std::optional<c10::OperatorHandle> op = dispatcher.findSchema(name);
    if (op && name.name.starts_with("aten::") && needs_the_cpu_kernel(*op) &&
        !op->hasKernelForDispatchKey(c10::DispatchKey::PrivateUse1)) {
      library.impl(c10::toString(name).c_str(), torch::CppFunction::makeFromBoxedFunction<&run_on_host>());
    }
  }
}

// nn.TransformerEncoder nests its input when it is given a padding mask.
TORCH_LIBRARY_IMPL(aten, NestedTensorPrivateUse1, library) {
  library.impl("_to_copy", copy_nested);
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const std::optional<c10::OperatorHandle> op = dispatcher.findSchema(name);
    if (op && name.name.starts_with("aten::") && name.name != "aten::_to_copy" &&
        op->hasKernelForDispatchKey(c10::DispatchKey::NestedTensorCPU)) {
      library.impl(c10::toString(name).c_str(), torch::CppFunction::makeFromBoxedFunction<&run_on_host>());
    }
  }
}

// These operators have no derivative of their own: autograd records the operators that they decompose into.
TORCH_LIBRARY_IMPL(aten, AutogradPrivateUse1, library) {
  for (const char* name :
       {"scaled_dot_product_attention", "lstm.input", "lstm.data", "gru.input", "gru.data", "lstm_cell", "gru_cell"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&run_with_autograd>());
  }
}

// The simulator's controls as operators, for programs that load this library without linking to it.
TORCH_LIBRARY(cleave_sim, library) {
  library.def("set_memory(int index, int? bytes) -> ()", [](std::int64_t index, std::optional<std::int64_t> bytes) {
    check_index(index);
    set_memory(static_cast<int>(index), bytes);
  });
  library.def("allocated_bytes(int index) -> int", [](std::int64_t index) {
    check_index(index);
    return allocated_bytes(static_cast<int>(index));
  });
  library.def("peak_bytes(int index) -> int", [](std::int64_t index) {
    check_index(index);
    return peak_bytes(static_cast<int>(index));
  });
  library.def("mode() -> str", []() -> std::string { return is_in_cuda_mode() ? "cuda" : "plain"; });
  library.def("set_mode(str mode) -> ()", [](const std::string& mode) {
    TORCH_CHECK(mode == "plain" || mode == "cuda", "the simulated devices have no mode '", mode,
                "'\n  choose plain or cuda");
    set_mode(mode == "cuda" ? Mode::kCuda : Mode::kPlain);
  });
  library.def("set_link(float? bandwidth, float latency) -> ()",
              [](std::optional<double> bandwidth, double latency) { set_link(bandwidth, latency); });
  library.def("reset_peaks() -> ()", [] { reset_peaks(); });
  library.def("_rng_state(int index) -> Tensor", [](std::int64_t index) {
    at::Generator own = generator(index);
    const std::scoped_lock lock(own.mutex());
    return own.get_state();
  });
  library.def("_set_rng_state(int index, Tensor state) -> ()", [](std::int64_t index, const at::Tensor& state) {
    at::Generator own = generator(index);
    const std::scoped_lock lock(own.mutex());
    own.set_state(state);
  });
  library.def("_manual_seed(int seed) -> ()", [](std::int64_t seed) {
    for (int index = 0; index < kDeviceCount; ++index) {
      at::Generator own = generator(index);
      const std::scoped_lock lock(own.mutex());
      own.set_current_seed(static_cast<std::uint64_t>(seed));
    }
  });
}

}  // namespace cleave::sim
