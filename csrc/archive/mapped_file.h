#pragma once

#include <cstddef>
#include <thread>

namespace cleave {

/// A file in memory, of which only the pages that were read in the last few milliseconds stay resident. LibTorch reads
/// a tensor whole, in calls that cannot be entered, so a thread hands the pages back meanwhile.
class MappedFile {
 public:
  /// Writes never reach the file. They last only if `keeps_pages`, which leaves all pages to the system.
  MappedFile(int descriptor, std::size_t size, bool keeps_pages = false);
  MappedFile(const MappedFile&) = delete;
  MappedFile& operator=(const MappedFile&) = delete;
  MappedFile(MappedFile&&) = delete;
  MappedFile& operator=(MappedFile&&) = delete;
  ~MappedFile();

  /// Null where the system cannot map the file.
  [[nodiscard]] char* data() const { return data_; }

 private:
  char* data_ = nullptr;
  std::size_t size_;
  std::jthread sweeper_;
};

}  // namespace cleave
