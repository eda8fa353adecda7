#pragma once

#include <cstddef>
#include <thread>

#include "support/immovable.h"

namespace cleave {

/// A memory-mapped file that keeps little of itself resident. LibTorch reads whole tensors in calls that offer no hook,
/// so for a large file a background thread drops the resident pages every few milliseconds.
class MappedFile : Immovable {
 public:
  /// Writes never reach the file, and are lost when pages are dropped. `keeps_pages` turns the dropping off.
  MappedFile(int descriptor, std::size_t size, bool keeps_pages = false);
  ~MappedFile();

  /// Null where the system cannot map the file.
  [[nodiscard]] char* data() const { return data_; }

 private:
  char* data_ = nullptr;
  std::size_t size_;
  std::jthread sweeper_;
};

}  // namespace cleave
