#include "transform/stream/file_weights.h"

#include <ATen/ops/empty.h>
#include <sys/mman.h>
#include <unistd.h>

#include "ir/values.h"

namespace cleave {
namespace {

struct MappedWeight {
  FileRange range;
  void* start;
  std::size_t size;
};

void unmap_weight(void* context) {
  const std::unique_ptr<MappedWeight> weight(static_cast<MappedWeight*>(context));
  ::munmap(weight->start, weight->size);
}

}  // namespace

std::optional<at::Tensor> map_again(const at::Tensor& bytes, MappedRanges& ranges) {
  if (!bytes.is_cpu()) {
    return std::nullopt;
  }
  const FileRange* const known = file_range_of(bytes);
  const std::optional<FileRange> range =
      known == nullptr ? ranges.find(bytes.const_data_ptr(), bytes.nbytes()) : *known;
  if (!range || !is_unwritten(bytes.const_data_ptr(), bytes.nbytes())) {
    return std::nullopt;
  }
  range->file->check();
  const std::size_t lead = range->offset % static_cast<std::size_t>(::sysconf(_SC_PAGESIZE));
  const std::size_t size = lead + bytes.nbytes();
  void* const start = ::mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_NORESERVE,
                             range->file->descriptor(), static_cast<off_t>(range->offset - lead));
  if (start == MAP_FAILED) {
    return std::nullopt;
  }
  c10::DataPtr data(static_cast<char*>(start) + lead, new MappedWeight{*range, start, size}, unmap_weight, c10::kCPU);
  return at::empty({0}, at::kByte).set_(c10::Storage(c10::Storage::use_byte_size_t(), bytes.nbytes(), std::move(data)));
}

const FileRange* file_range_of(const c10::StorageImpl& storage) {
  const auto* const weight = storage.data_ptr().cast_context<MappedWeight>(unmap_weight);
  return weight == nullptr ? nullptr : &weight->range;
}

const FileRange* file_range_of(const at::Tensor& tensor) {
  return is_plain(tensor) ? file_range_of(*tensor.storage().unsafeGetStorageImpl()) : nullptr;
}

void check_files(const torch::jit::Module& module) {
  for_each_tensor(module._ivalue(), [](const at::Tensor& tensor) {
    if (const FileRange* const range = file_range_of(tensor)) {
      range->file->check();
    }
  });
}

}  // namespace cleave
