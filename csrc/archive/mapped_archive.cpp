#include "archive/mapped_archive.h"

#include <sys/stat.h>

#include "support/fail.h"

namespace cleave {

MappedArchive::MappedArchive(const std::filesystem::path& path)
    : opened_(std::fopen(path.c_str(), "rbe"), std::fclose), reader_(path.string()) {
  struct stat opened = {};
  struct stat named = {};
  if (!opened_ || ::fstat(::fileno(opened_.get()), &opened) != 0 || ::stat(path.c_str(), &named) != 0 ||
      opened.st_ino != named.st_ino) {
    fail("{} was replaced while it was being opened\n  try again", path.string());
  }
  size_ = opened.st_size;
}

void MappedArchive::map(bool keeps_pages) {
  file_ = std::make_shared<MappedFile>(::fileno(opened_.get()), size_, keeps_pages);
}

c10::Storage MappedArchive::storage(const std::string& name) {
  constexpr std::size_t kSmallest = 4096;
  constexpr std::size_t kAlignment = 64;
  constexpr std::size_t kCompressionField = 8;
  const std::size_t size = reader_.getRecordSize(name);
  if (file_ && file_->data() != nullptr && size >= kSmallest) {
    const std::size_t offset = reader_.getRecordOffset(name);
    if (offset % kAlignment == 0 && offset <= size_ && size <= size_ - offset &&
        file_->data()[reader_.getRecordHeaderOffset(name) + kCompressionField] == 0) {
      const auto release = [](void* owner) { delete static_cast<std::shared_ptr<MappedFile>*>(owner); };
      return {c10::Storage::use_byte_size_t(), size,
              c10::DataPtr(file_->data() + offset, new std::shared_ptr(file_), release, c10::kCPU)};
    }
  }
  return {c10::Storage::use_byte_size_t(), size, std::get<0>(reader_.getRecord(name))};
}

std::string MappedArchive::text(const std::string& name) {
  const auto [data, size] = reader_.getRecord(name);
  return {static_cast<const char*>(data.get()), size};
}

}  // namespace cleave
