#include "frontend/machine.h"

#include <ATen/Context.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/core/functional.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <cleave/cleave.h>
#include <dlfcn.h>

#include <fstream>
#include <mutex>

#include "graph/devices.h"
#include "support/fail.h"
#include "support/files.h"

namespace cleave {
namespace {

namespace fs = std::filesystem;

/// The folder of the library or the command that this code is part of.
fs::path own_folder() {
  Dl_info info{};
  const bool in_library = ::dladdr(reinterpret_cast<void*>(&own_folder), &info) != 0 &&
                          fs::path(info.dli_fname).filename().string().starts_with("libcleave");
  return fs::canonical(in_library ? info.dli_fname : "/proc/self/exe").parent_path();
}

c10::DeviceAllocator* counting_allocator(c10::Device device) {
  if (device.is_cpu()) {
    return nullptr;
  }
  at::globalContext().lazyInitDevice(device.type());
  return dynamic_cast<c10::DeviceAllocator*>(c10::GetAllocator(device.type()));
}

/// The number after the word `key` in a file of /proc or /sys. Without a key, the file's first number.
std::optional<Bytes> number_in(const fs::path& path, std::string_view key = "") {
  std::ifstream file(path);
  for (std::string word; !key.empty() && file >> word && word != key;) {
  }
  Bytes number = 0;
  return file >> number ? std::optional(number) : std::nullopt;
}

}  // namespace

void load_library(const fs::path& path) {
  require_file(path, "library");
  if (::dlopen(fs::absolute(path).c_str(), RTLD_NOW | RTLD_GLOBAL) == nullptr) {
    const std::string cause = ::dlerror();
    fail("cannot load the library {}: {}\n  {}", path.string(), cause,
         cause.find("libtorch_python") == std::string::npos
             ? "it must be built for the LibTorch that Cleave uses"
             : "it links to Python, so first load its libpython3.N.so, and then torch's lib/libtorch_python.so");
  }
}

void load_simulated_devices() {
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  if (c10::get_privateuse1_backend() == "sim") {
    return;
  }
  if (c10::is_privateuse1_backend_registered()) {
    fail(
        "the simulated devices need PyTorch's one slot for an extra backend, and {} has it\n"
        "  use them in a process without that backend",
        c10::get_privateuse1_backend());
  }
  const fs::path beside = own_folder() / "libcleave_sim.so";
  load_library(fs::exists(beside) ? beside : own_folder().parent_path() / "lib" / beside.filename());
}

c10::Device to_torch_device(const std::string& text) {
  const std::string name = canonical_device(text);
  const bool simulated = name.starts_with("sim:");
  if (simulated) {
    load_simulated_devices();
  }
  std::optional<c10::Device> device;
  try {
    device = c10::Device(name);
  } catch (const c10::Error&) {
    fail("PyTorch knows no device '{}'\n  use cpu, cuda:N or sim:N, or load its backend with --load-library", text);
  }
  if (device->is_meta() || (simulated && !is_present(*device))) {
    fail("there is no device {} to run on\n  the simulated devices are sim:0 to sim:15", name);
  }
  return *device;
}

std::vector<c10::Device> torch_devices_of(const Plan& plan) {
  return c10::fmap(plan.devices, [](const Plan::Device& device) { return to_torch_device(device.device); });
}

bool is_present(c10::Device device) {
  return device.is_cpu() || (c10::impl::hasDeviceGuardImpl(device.type()) &&
                             device.index() < c10::impl::getDeviceGuardImpl(device.type())->deviceCount());
}

bool behaves_as_cuda(c10::Device device) {
  if (!device.is_privateuseone() || c10::get_privateuse1_backend() != "sim") {
    return device.is_cuda();
  }
  torch::jit::Stack stack;
  c10::Dispatcher::singleton().findSchemaOrThrow("cleave_sim::mode", "").callBoxed(stack);
  return stack[0].toStringRef() == "cuda";
}

std::optional<Bytes> reported_memory(c10::Device device) {
  if (!is_present(device)) {
    fail("this machine has no {0} to ask for its memory\n  give it, as in {0}=8GiB", device.str());
  }
  c10::DeviceAllocator* allocator = counting_allocator(device);
  try {
    const auto [free, total] =
        allocator == nullptr ? std::pair<std::size_t, std::size_t>() : allocator->getMemoryInfo(device.index());
    return total == 0 ? std::nullopt : std::optional(static_cast<Bytes>(free));
  } catch (const c10::NotImplementedError&) {
    return std::nullopt;
  }
}

std::vector<c10::Device> present_accelerators() {
  std::vector<c10::Device> devices;
  for (const c10::DeviceType type : {c10::kCUDA, c10::kXPU, c10::kMPS, c10::kPrivateUse1}) {
    for (c10::Device device(type, 0); is_present(device);
         device.set_index(static_cast<c10::DeviceIndex>(device.index() + 1))) {
      if (!device.str().starts_with("sim") || reported_memory(device)) {
        devices.push_back(device);
      }
    }
  }
  return devices;
}

Bytes usual_reserve(c10::Device device, Bytes free) {
  constexpr Bytes kBytesForEachReserved = 20;
  constexpr Bytes kWorkspaces = Bytes{128} << 20;
  if (device.is_cpu() || device.str().starts_with("sim")) {
    return 0;
  }
  return std::max(free / kBytesForEachReserved, std::min(free / 2, kWorkspaces));
}

std::optional<Bytes> free_host_memory() {
  const std::optional<Bytes> kibibytes = number_in("/proc/meminfo", "MemAvailable:");
  std::optional<Bytes> free = kibibytes ? std::optional(*kibibytes * 1024) : std::nullopt;
  const auto limit_by = [&](const fs::path& folder, const char* limit_file, const char* anonymous) {
    if (const std::optional<Bytes> limit = number_in(folder / limit_file)) {
      const Bytes left = std::max<Bytes>(*limit - number_in(folder / "memory.stat", anonymous).value_or(0), 1);
      free = std::min(free.value_or(left), left);
    }
  };
  limit_by("/sys/fs/cgroup/memory", "memory.limit_in_bytes", "total_rss");
  std::ifstream groups("/proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    if (!line.starts_with("0::")) {
      continue;
    }
    fs::path folder = "/sys/fs/cgroup";
    for (const fs::path& part : fs::path(line.substr(3))) {
      folder /= part.relative_path();
      limit_by(folder, "memory.max", "anon");
    }
  }
  return free;
}

std::optional<Bytes> peak_on(c10::Device device) {
  c10::DeviceAllocator* allocator = counting_allocator(device);
  if (allocator == nullptr) {
    return std::nullopt;
  }
  return allocator->getDeviceStats(device.index()).allocated_bytes[0].peak;  // Of all its pools.
}

std::optional<Bytes> used_on(c10::Device device) {
  if (device.is_cpu()) {
    const std::optional<Bytes> kibibytes = number_in("/proc/self/status", "VmRSS:");
    return kibibytes ? std::optional(*kibibytes << 10) : std::nullopt;
  }
  c10::DeviceAllocator* allocator = counting_allocator(device);
  return allocator == nullptr ? std::nullopt
                              : std::optional(allocator->getDeviceStats(device.index()).allocated_bytes[0].current);
}

bool says_out_of_memory(std::string_view cause) {
  return cause.find("out of memory") != std::string_view::npos ||
         cause.find("can't allocate memory") != std::string_view::npos;
}

void set_simulated_memory(c10::Device device, std::optional<Bytes> bytes) {
  torch::jit::Stack stack{static_cast<std::int64_t>(device.index()), bytes};
  c10::Dispatcher::singleton().findSchemaOrThrow("cleave_sim::set_memory", "").callBoxed(stack);
}

}  // namespace cleave
