#include "transform/stream/copier.h"

#include <ATen/core/grad_mode.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <c10/core/InferenceMode.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <fcntl.h>
#include <unistd.h>

#include <array>
#include <condition_variable>
#include <deque>
#include <map>
#include <mutex>
#include <thread>

#include "frontend/machine.h"
#include "graph/placement.h"
#include "ir/values.h"
#include "transform/split/relocate.h"
#include "transform/stream/file_weights.h"

namespace cleave {
namespace {

/// Where a dense tensor's bytes are in its file, unless it has none or has been written to.
std::optional<FileRange> place_in_file(const at::Tensor& tensor) {
  const FileRange* const range = file_range_of(tensor);
  if (range == nullptr) {
    return std::nullopt;
  }
  range->file->check();
  if (!is_unwritten(tensor.const_data_ptr(), tensor.nbytes())) {
    return std::nullopt;
  }
  return FileRange{range->file, range->offset + (tensor.storage_offset() * tensor.element_size())};
}

/// Whether a copier can copy a tensor as one run of bytes, and there is a reason to.
bool suits_a_copier(const at::Tensor& weight, c10::Device device) {
  const bool has_to_move =
      device.is_cpu() ? file_range_of(weight) != nullptr : device.is_cuda() || is_simulated(device);
  return has_to_move && is_plain(weight) && weight.is_cpu() && weight.numel() > 0 &&
         weight.is_non_overlapping_and_dense() && !weight.is_conj() && !weight.is_neg() &&
         !(weight.requires_grad() && at::GradMode::is_enabled());
}

c10::Stream stream_of_this_thread(c10::Device device) {
  return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

}  // namespace

/// Makes the fetches for one device, one at a time. It frees no tensor of theirs, as that may take Python's lock.
class Copier {
 public:
  /// Copiers are never destroyed. A forked process, which lacks their threads, gets new ones.
  static Copier& of(c10::Device device) {
    static std::mutex mutex;
    static auto* const all = new std::map<std::tuple<pid_t, c10::DeviceType, c10::DeviceIndex>, Copier>();
    const std::scoped_lock lock(mutex);
    const auto [found, is_new] = all->try_emplace({::getpid(), device.type(), device.index()});
    if (is_new) {
      std::thread(&Copier::serve, &found->second).detach();
    }
    return found->second;
  }

  void push(PendingFetch& fetch) {
    const std::scoped_lock lock(mutex_);
    queue_.push_back(&fetch);
    has_work_.notify_one();
  }

  /// A fetch that is waited for goes before those that were only started ahead.
  void wait_for(PendingFetch& fetch) {
    std::unique_lock lock(mutex_);
    if (std::erase(queue_, &fetch) > 0) {
      queue_.push_front(&fetch);
    }
    has_finished_.wait(lock, [&] { return fetch.is_done_; });
  }

  void withdraw(PendingFetch& fetch) {
    std::unique_lock lock(mutex_);
    if (std::erase(queue_, &fetch) == 0) {
      has_finished_.wait(lock, [&] { return fetch.is_done_; });
    }
  }

 private:
  /// Half of the staging memory. One half is filled while the other is sent.
  struct Buffer {
    at::Tensor bytes;
    std::optional<c10::Event> sent;
  };

  void serve() {
    const c10::InferenceMode any_tensor;
    std::unique_lock lock(mutex_);
    while (true) {
      has_work_.wait(lock, [&] { return !queue_.empty(); });
      PendingFetch& fetch = *queue_.front();
      queue_.pop_front();
      lock.unlock();
      std::exception_ptr error;
      try {
        copy(fetch);
      } catch (...) {
        error = std::current_exception();
      }
      lock.lock();
      fetch.error_ = std::move(error);
      fetch.is_done_ = true;
      has_finished_.notify_all();
    }
  }

  void copy(PendingFetch& fetch) {
    const std::optional<FileRange> in_file = place_in_file(fetch.source_);
    const c10::Device device = fetch.target_.device();
    if (fetch.room_ && fetch.arrival_) {
      copy_on_stream(fetch, in_file, *fetch.room_, *fetch.arrival_);
    } else if (!in_file) {
      fetch.target_.copy_(fetch.source_);
    } else if (device.is_cpu()) {
      in_file->file->read(in_file->offset, fetch.target_.mutable_data_ptr(), fetch.target_.nbytes());
    } else {
      copy_in_pieces(fetch, in_file, std::nullopt);
    }
  }

  void copy_on_stream(const PendingFetch& fetch, const std::optional<FileRange>& in_file, const c10::Event& room,
                      c10::Event& arrival) {
    const c10::Device device = fetch.target_.device();
    const c10::Stream stream =
        stream_ ? *stream_
                : c10::impl::VirtualGuardImpl(device.type()).getStreamFromGlobalPool(device, /*isHighPriority=*/true);
    stream_ = stream;
    const c10::StreamGuard guard(stream);
    room.block(stream);
    try {
      copy_in_pieces(fetch, in_file, stream);
    } catch (...) {
      stream.synchronize();  // Some pieces may be on their way to memory that is about to be freed.
      throw;
    }
    arrival.record(stream);
  }

  void copy_in_pieces(const PendingFetch& fetch, const std::optional<FileRange>& in_file,
                      std::optional<c10::Stream> stream) {
    const std::int64_t count = fetch.source_.numel();
    const at::Tensor source = fetch.source_.as_strided({count}, {1});
    const at::Tensor target = fetch.target_.as_strided({count}, {1});
    const std::int64_t most = kStagingBytes / 2 / source.element_size();
    for (std::int64_t first = 0; first < count; first += most) {
      const std::int64_t length = std::min(most, count - first);
      Buffer& buffer = buffers_[turn_++ % 2];
      if (!buffer.bytes.defined()) {
        buffer.bytes = at::empty({kStagingBytes / 2}, at::TensorOptions(at::kByte).pinned_memory(target.is_cuda()));
      }
      if (const std::optional<c10::Event> sent = std::exchange(buffer.sent, std::nullopt)) {
        sent->synchronize();
      }
      const at::Tensor piece = buffer.bytes.view(source.scalar_type()).narrow(0, 0, length);
      if (in_file) {
        in_file->file->read(in_file->offset + (first * source.element_size()), piece.mutable_data_ptr(),
                            piece.nbytes());
      } else {
        piece.copy_(source.narrow(0, first, length));
      }
      target.narrow(0, first, length).copy_(piece, /*non_blocking=*/stream.has_value());
      if (stream) {
        buffer.sent.emplace(stream->device_type()).record(*stream);
      }
    }
  }

  std::mutex mutex_;
  std::condition_variable has_work_;
  std::condition_variable has_finished_;
  std::deque<PendingFetch*> queue_;
  // Only the copier's thread uses these.
  std::optional<c10::Stream> stream_;
  std::array<Buffer, 2> buffers_;
  std::size_t turn_ = 0;
};

PendingFetch::PendingFetch(at::Tensor weight, c10::Device device) : source_(std::move(weight)) {
  const FileRange* const range = file_range_of(source_);
  if (range != nullptr) {
    range->file->check();
  }
  if (source_.requires_grad() && at::GradMode::is_enabled() && source_.device() != device) {
    TORCH_WARN_ONCE(
        "gradients are on, so autograd keeps each streamed weight on its device, where the plan has no room "
        "for them\n  call the model under torch.no_grad() or torch.inference_mode()");
  }
  const bool is_direct = !suits_a_copier(source_, device);
  {
    const bool records_gradients = at::GradMode::is_enabled();
    const c10::InferenceMode like_a_weight(false);  // Only then do the copy's views require gradients as it does.
    const at::AutoGradMode as_before(records_gradients);
    target_ = is_direct ? source_.to(device)
                        : at::empty_strided(source_.sizes(), source_.strides(), source_.options().device(device));
  }
  if (is_direct) {
    return;
  }
  if (range != nullptr) {
    ::posix_fadvise(range->file->descriptor(),
                    static_cast<off_t>(range->offset + (source_.storage_offset() * source_.element_size())),
                    static_cast<off_t>(source_.nbytes()), POSIX_FADV_WILLNEED);
  }
  if (behaves_as_cuda(device)) {
    room_.emplace(device.type()).record(stream_of_this_thread(target_.device()));
    arrival_.emplace(device.type());
  }
  copier_ = &Copier::of(target_.device());
  copier_->push(*this);
}

PendingFetch::~PendingFetch() {
  if (copier_ == nullptr) {
    return;
  }
  copier_->withdraw(*this);
  try {
    if (arrival_ && arrival_->was_marked_for_recording()) {
      arrival_->synchronize();
    }
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the device has failed, and copies nothing more.
  }
}

at::Tensor PendingFetch::finish() {
  if (copier_ != nullptr) {
    copier_->wait_for(*this);
    if (error_) {
      std::rethrow_exception(error_);
    }
    if (arrival_) {
      arrival_->block(stream_of_this_thread(target_.device()));
    }
    copier_ = nullptr;
  }
  if (source_.requires_grad() &&
      !target_.requires_grad()) {  // `matmul` picks its kernel by this, even without gradients.
    target_.set_requires_grad(true);
  }
  return std::move(target_);
}

}  // namespace cleave
