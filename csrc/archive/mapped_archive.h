#pragma once

#include <c10/core/Storage.h>
#include <caffe2/serialize/inline_container.h>

#include <cstdio>
#include <filesystem>
#include <memory>

#include "archive/mapped_file.h"

namespace cleave {

/// One of PyTorch's zip archives, whose records can serve as storages without being read.
class MappedArchive : Immovable {
 public:
  explicit MappedArchive(const std::filesystem::path& path);

  [[nodiscard]] caffe2::serialize::PyTorchStreamReader& reader() { return reader_; }

  /// From now on, `storage` maps records. `keeps_pages` is that of `MappedFile`.
  void map(bool keeps_pages);

  /// A record's bytes in the mapped file, or a copy: before `map`, or if the record is small, compressed or misaligned.
  c10::Storage storage(const std::string& name);

  std::string text(const std::string& name);

 private:
  std::unique_ptr<std::FILE, int (*)(std::FILE*)> opened_;
  std::size_t size_ = 0;
  caffe2::serialize::PyTorchStreamReader reader_;
  std::shared_ptr<MappedFile> file_;
};

}  // namespace cleave
