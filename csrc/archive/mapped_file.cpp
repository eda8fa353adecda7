#include "archive/mapped_file.h"

#include <sys/mman.h>

#include <chrono>

namespace cleave {
namespace {

constexpr std::chrono::milliseconds kBetweenSweeps{5};
constexpr std::size_t kSmallestSwept = std::size_t{64} << 20;

}  // namespace

MappedFile::MappedFile(int descriptor, std::size_t size, bool keeps_pages) : size_(size) {
  void* const start = ::mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_NORESERVE, descriptor, 0);
  data_ = start == MAP_FAILED ? nullptr : static_cast<char*>(start);
  if (data_ != nullptr && !keeps_pages && size >= kSmallestSwept) {
    sweeper_ = std::jthread([this](const std::stop_token& stop) {
      while (!stop.stop_requested()) {
        std::this_thread::sleep_for(kBetweenSweeps);
        ::madvise(data_, size_, MADV_DONTNEED);
      }
    });
  }
}

MappedFile::~MappedFile() {
  sweeper_ = {};
  if (data_ != nullptr) {
    ::munmap(data_, size_);
  }
}

}  // namespace cleave
