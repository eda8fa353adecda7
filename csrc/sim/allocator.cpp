#include "sim/allocator.h"

#include <c10/core/CPUAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <cleave/sim.h>

#include <algorithm>
#include <array>
#include <memory>
#include <mutex>

namespace cleave::sim {
namespace {

struct Account {
  std::mutex mutex;
  std::optional<std::int64_t> cap;
  std::int64_t allocated = 0;
  std::int64_t peak = 0;
};

Account& account(std::int64_t index) {
  // Never destroyed: tensors in other libraries' statics may be freed after this library's.
  static auto* const accounts = new std::array<Account, kDeviceCount>();
  check_index(index);
  return (*accounts)[index];
}

struct Allocation {
  c10::DataPtr host;
  std::int64_t bytes;
  Account* owner;
};

void free_allocation(void* context) {
  const std::unique_ptr<Allocation> allocation(static_cast<Allocation*>(context));
  const std::scoped_lock lock(allocation->owner->mutex);
  allocation->owner->allocated -= allocation->bytes;
}

/// Implements the interface through which LibTorch reads any accelerator's memory.
class Allocator final : public c10::DeviceAllocator {
 public:
  c10::DataPtr allocate(std::size_t bytes) override {
    return adopt(c10::GetCPUAllocator()->allocate(bytes), bytes, current_device());
  }

  void copy_data(void* to, const void* from, std::size_t bytes) const override { default_copy_data(to, from, bytes); }
  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t /*pool*/) override {}
  void recordStream(const c10::DataPtr& /*data*/, c10::Stream /*stream*/) override {}
  void resetAccumulatedStats(c10::DeviceIndex /*device*/) override {}

  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex device) override {
    c10::CachingDeviceAllocator::DeviceStats stats;
    stats.allocated_bytes[0].current = allocated_bytes(device);
    stats.allocated_bytes[0].peak = peak_bytes(device);
    stats.reserved_bytes = stats.allocated_bytes;
    return stats;
  }

  void resetPeakStats(c10::DeviceIndex device) override {
    Account& owner = account(device);
    const std::scoped_lock lock(owner.mutex);
    owner.peak = owner.allocated;
  }

  /// Free and total bytes. A device without a cap reports zeros.
  std::pair<std::size_t, std::size_t> getMemoryInfo(c10::DeviceIndex device) override {
    Account& owner = account(device);
    const std::scoped_lock lock(owner.mutex);
    const std::int64_t total = owner.cap.value_or(0);
    return {std::max<std::int64_t>(total - owner.allocated, 0), total};
  }
};

Allocator& instance() {
  static auto* const allocator = new Allocator();
  return *allocator;
}

}  // namespace

c10::DeviceIndex& current_device() {
  thread_local c10::DeviceIndex index = 0;
  return index;
}

void check_index(std::int64_t index) {
  TORCH_CHECK(index >= 0 && index < kDeviceCount, "there is no sim:", index,
              "; the simulated devices are sim:0 to sim:", kDeviceCount - 1);
}

c10::Allocator* allocator() {
  return &instance();
}

c10::DataPtr adopt(c10::DataPtr host, std::size_t bytes, c10::DeviceIndex device) {
  Account& owner = account(device);
  const auto wanted = static_cast<std::int64_t>(bytes);
  {
    const std::scoped_lock lock(owner.mutex);
    TORCH_CHECK_WITH(OutOfMemoryError, !owner.cap || wanted == 0 || owner.allocated + wanted <= *owner.cap,
                     "sim:", static_cast<int>(device), " is out of memory: it holds ", owner.allocated, " of its ",
                     owner.cap.value_or(0), " bytes, and was asked for ", wanted, " more");
    owner.allocated += wanted;
    owner.peak = std::max(owner.peak, owner.allocated);
  }
  void* const data = host.get();
  return {data, new Allocation{std::move(host), wanted, &owner}, free_allocation, {c10::kPrivateUse1, device}};
}

void set_memory(int index, std::optional<std::int64_t> bytes) {
  TORCH_CHECK(bytes.value_or(1) > 0, "the memory of sim:", index, " must be above zero");
  Account& owner = account(index);
  const std::scoped_lock lock(owner.mutex);
  owner.cap = bytes;
}

std::int64_t allocated_bytes(int index) {
  Account& owner = account(index);
  const std::scoped_lock lock(owner.mutex);
  return owner.allocated;
}

std::int64_t peak_bytes(int index) {
  Account& owner = account(index);
  const std::scoped_lock lock(owner.mutex);
  return owner.peak;
}

void reset_peaks() {
  for (int index = 0; index < kDeviceCount; ++index) {
    instance().resetPeakStats(static_cast<c10::DeviceIndex>(index));
  }
}

}  // namespace cleave::sim
