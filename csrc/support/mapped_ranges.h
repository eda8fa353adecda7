#pragma once

#include <sys/stat.h>

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "support/immovable.h"

/// Finds the files behind this process's memory, so that bytes which are mapped can be read without their mapping.
/// A read through a mapping keeps the pages resident, and is fatal if the file has been cut short.
namespace cleave {

/// A file that is held open, and that must stay as it was when it was opened.
class WatchedFile : Immovable {
 public:
  explicit WatchedFile(std::string path);
  ~WatchedFile();

  [[nodiscard]] int descriptor() const { return descriptor_; }
  [[nodiscard]] const struct stat& status() const { return opened_; }

  /// Throws if the file may have been written to, or cut short. One that was only unlinked is still good.
  void check() const;
  /// Throws as `check` does, also for a change during the read.
  void read(std::size_t offset, void* data, std::size_t size) const;

 private:
  [[noreturn]] void fail_as_changed() const;

  std::string path_;
  int descriptor_;
  struct stat opened_ = {};
};

struct FileRange {
  std::shared_ptr<const WatchedFile> file;
  std::size_t offset;
};

/// The private file mappings that this process had when the object was made.
class MappedRanges {
 public:
  MappedRanges();

  /// Where some memory is in its file. Nothing if it has none, or the file can no longer be opened.
  std::optional<FileRange> find(const void* data, std::size_t size);

 private:
  struct Range {
    std::uintptr_t start = 0;
    std::size_t offset = 0;
    ino_t inode = 0;
    std::string path;
  };

  std::map<std::uintptr_t, Range> ranges_;  ///< By end.
  std::map<std::string, std::shared_ptr<const WatchedFile>> files_;
};

/// Whether memory in a private file mapping is known to hold the file's bytes, as none of its pages has been written
/// to.
bool is_unwritten(const void* data, std::size_t size);

}  // namespace cleave
