#include "sim/allocator.h"

#include <c10/core/CPUAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <cleave/sim.h>

#include <algorithm>
#include <cstring>
#include <memory>
#include <mutex>

#include "sim/segments.h"

namespace cleave::sim {
namespace {

struct Account {
  explicit Account(c10::DeviceIndex index) : device(index), segments(index) {}

  /// What the cap is on: the segments, and the tensors outside them.
  [[nodiscard]] std::int64_t reserved() const { return loose + segments.reserved_bytes(); }

  void add(std::int64_t bytes) {
    allocated += bytes;
    peak = std::max(peak, allocated);
    most_reserved = std::max(most_reserved, reserved());
  }

  [[noreturn]] void refuse(std::int64_t wanted) const {
    C10_THROW_ERROR(OutOfMemoryError,
                    c10::str("sim:", static_cast<int>(device), " is out of memory: it holds ", reserved(), " of its ",
                             cap.value_or(0), " bytes, and was asked for ", wanted, " more"));
  }

  c10::DeviceIndex device;
  std::mutex mutex;
  std::optional<std::int64_t> cap;
  Segments segments;
  std::int64_t loose = 0;
  std::int64_t allocated = 0;
  std::int64_t peak = 0;
  std::int64_t most_reserved = 0;
};

Account& account(std::int64_t index) {
  // Never destroyed: tensors in other libraries' statics may be freed after this library's.
  static auto* const accounts = [] {
    auto* all = new std::deque<Account>();
    for (int device = 0; device < kDeviceCount; ++device) {
      all->emplace_back(static_cast<c10::DeviceIndex>(device));
    }
    return all;
  }();
  check_index(index);
  return (*accounts)[index];
}

/// Either host memory of its own, or a block of a segment.
struct Allocation {
  Account* owner;
  std::int64_t bytes;
  c10::DataPtr host;
  Segments::Block* block = nullptr;
};

void free_allocation(void* context) {
  const std::unique_ptr<Allocation> allocation(static_cast<Allocation*>(context));
  Account& owner = *allocation->owner;
  const std::scoped_lock lock(owner.mutex);
  owner.allocated -= allocation->bytes;
  if (allocation->block == nullptr) {
    owner.loose -= allocation->bytes;
  } else {
    owner.segments.free(allocation->block);
  }
}

Allocation* allocation_of(const c10::DataPtr& data) {
  return data.cast_context<Allocation>(free_allocation);
}

c10::DataPtr allocate_block(std::size_t bytes, c10::DeviceIndex device) {
  Account& owner = account(device);
  Queue& queue = current_queue(device);
  const auto wanted = static_cast<std::int64_t>(bytes);
  const std::scoped_lock lock(owner.mutex);
  const std::int64_t cap = owner.cap ? *owner.cap - owner.loose : INT64_MAX;
  Segments::Block* block = owner.segments.allocate(wanted, queue, cap);
  if (block == nullptr) {
    owner.segments.release_unused();
    block = owner.segments.allocate(wanted, queue, cap);
  }
  if (block == nullptr) {
    owner.refuse(wanted);
  }
  owner.add(block->bytes);
  return {block->data, new Allocation{&owner, block->bytes, {}, block}, free_allocation, {c10::kPrivateUse1, device}};
}

/// Implements the interface through which LibTorch reads any accelerator's memory.
class Allocator final : public c10::DeviceAllocator {
 public:
  c10::DataPtr allocate(std::size_t bytes) override {
    if (is_in_cuda_mode() && bytes > 0) {
      return allocate_block(bytes, current_device());
    }
    return adopt(c10::GetCPUAllocator()->allocate(bytes), bytes, current_device());
  }

  void copy_data(void* to, const void* from, std::size_t bytes) const override {
    current_queue(current_device()).finish();
    default_copy_data(to, from, bytes);
  }

  bool initialized() override { return true; }
  void recordStream(const c10::DataPtr& data, c10::Stream stream) override { record_stream(data, stream); }
  void resetAccumulatedStats(c10::DeviceIndex /*device*/) override {}

  void emptyCache(c10::MempoolId_t /*pool*/) override {
    for (int index = 0; index < kDeviceCount; ++index) {
      const std::scoped_lock lock(account(index).mutex);
      account(index).segments.release_unused();
    }
  }

  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex device) override {
    Account& owner = account(device);
    const std::scoped_lock lock(owner.mutex);
    c10::CachingDeviceAllocator::DeviceStats stats;
    stats.allocated_bytes[0].current = owner.allocated;
    stats.allocated_bytes[0].peak = owner.peak;
    stats.reserved_bytes[0].current = owner.reserved();
    stats.reserved_bytes[0].peak = owner.most_reserved;
    return stats;
  }

  void resetPeakStats(c10::DeviceIndex device) override {
    Account& owner = account(device);
    const std::scoped_lock lock(owner.mutex);
    owner.peak = owner.allocated;
    owner.most_reserved = owner.reserved();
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

c10::Allocator* allocator() {
  return &instance();
}

c10::DataPtr adopt(c10::DataPtr host, std::size_t bytes, c10::DeviceIndex device) {
  if (is_in_cuda_mode() && bytes > 0) {
    c10::DataPtr block = allocate_block(bytes, device);
    current_queue(device).push([to = block.get(), from = std::make_shared<c10::DataPtr>(std::move(host)), bytes] {
      std::memcpy(to, from->get(), bytes);
      from->clear();
    });
    return block;
  }
  Account& owner = account(device);
  const auto wanted = static_cast<std::int64_t>(bytes);
  {
    const std::scoped_lock lock(owner.mutex);
    const auto fits = [&] { return !owner.cap || wanted == 0 || owner.reserved() + wanted <= *owner.cap; };
    if (!fits() && owner.segments.reserved_bytes() > 0) {  // They are left over from CUDA mode.
      owner.segments.release_unused();
    }
    if (!fits()) {
      owner.refuse(wanted);
    }
    owner.loose += wanted;
    owner.add(wanted);
  }
  void* const data = host.get();
  return {data, new Allocation{&owner, wanted, std::move(host)}, free_allocation, {c10::kPrivateUse1, device}};
}

bool is_in_a_segment(const c10::DataPtr& data) {
  const Allocation* const allocation = allocation_of(data);
  return allocation != nullptr && allocation->block != nullptr;
}

void record_stream(const c10::DataPtr& data, c10::Stream stream) {
  if (is_in_a_segment(data)) {
    const Allocation& allocation = *allocation_of(data);
    const std::scoped_lock lock(allocation.owner->mutex);
    if (Queue* const user = &queue_of(stream); user != allocation.block->queue) {
      allocation.block->other_users.insert(user);
    }
  }
}

void set_memory(int index, std::optional<std::int64_t> bytes) {
  TORCH_CHECK(bytes.value_or(1) > 0, "the memory of sim:", index, " must be above zero");
  Account& owner = account(index);
  const std::scoped_lock lock(owner.mutex);
  owner.cap = bytes;
  if (bytes && owner.segments.reserved_bytes() > 0) {  // Or cached segments would serve requests past the cap.
    owner.segments.release_unused();
  }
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
