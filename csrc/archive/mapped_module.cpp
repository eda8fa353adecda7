// LibTorch's loader takes ready storages only for a module inside a torch.package. So the file's code and pickles are
// put into such an archive in memory, and its tensors are offered as storages on the mapped file.

#include "archive/mapped_module.h"

#include <c10/util/ScopeExit.h>
#include <caffe2/serialize/inline_container.h>
#include <fcntl.h>
#include <fmt/format.h>
#include <sys/stat.h>
#include <torch/csrc/jit/serialization/import.h>
#include <torch/csrc/jit/serialization/storage_context.h>
#include <unistd.h>

#include <functional>
#include <memory>

#include "archive/mapped_file.h"
#include "support/fail.h"

namespace cleave {
namespace {

namespace jit = torch::jit;
using caffe2::serialize::PyTorchStreamReader;

constexpr const char* kModule = "0";

std::string in_package(const std::string& name) {
  return name.starts_with("code/") ? ".data/ts_code/" + name : fmt::format(".data/ts_code/{}/{}", kModule, name);
}

struct Skeleton {
  std::string bytes;
  bool sets_state = false;  ///< It has a `__setstate__`, which runs during loading and may write to a weight.
  bool has_native = false;  ///< It has a C++ object, which may write to a weight, and whose copies share tensors.
};

Skeleton skeleton_of(PyTorchStreamReader& archive) {
  Skeleton skeleton;
  caffe2::serialize::PyTorchStreamWriter writer([&](const void* data, std::size_t size) {
    skeleton.bytes.append(static_cast<const char*>(data), size);
    return size;
  });
  for (const std::string& name : archive.getAllRecords()) {
    const bool is_code = name.starts_with("code/") && !name.ends_with('/');
    if (is_code || name == "data.pkl" || name == "constants.pkl") {
      const auto [data, size] = archive.getRecord(name);
      const std::string_view text(static_cast<const char*>(data.get()), size);
      skeleton.sets_state = skeleton.sets_state || (is_code && text.find("__setstate__") != std::string_view::npos);
      skeleton.has_native =
          skeleton.has_native || (!is_code && text.find("__torch__.torch.classes.") != std::string_view::npos);
      writer.writeRecord(in_package(name), data.get(), size);
    }
  }
  const std::string version = std::to_string(archive.version());
  writer.writeRecord(".data/version", version.data(), version.size());
  writer.writeEndOfFile();
  return skeleton;
}

/// An archive in memory that calls `notify` the first time that the watched offset is read.
class WatchedBytes final : public caffe2::serialize::ReadAdapterInterface {
 public:
  explicit WatchedBytes(std::string bytes) : bytes_(std::move(bytes)) {}
  void watch(std::uint64_t offset, std::function<void()> notify) {
    offset_ = offset;
    notify_ = std::move(notify);
  }
  [[nodiscard]] std::size_t size() const override { return bytes_.size(); }
  std::size_t read(std::uint64_t position, void* data, std::size_t size, const char* /*what*/) const override {
    if (position == offset_ && notify_) {
      std::exchange(notify_, nullptr)();
    }
    return bytes_.copy(static_cast<char*>(data), size, position);
  }

 private:
  std::string bytes_;
  std::uint64_t offset_ = 0;
  mutable std::function<void()> notify_;
};

/// A record's bytes in the mapped file, or a copy if the record is small, compressed or misaligned.
c10::DataPtr bytes_of(PyTorchStreamReader& archive, const std::string& name, const std::shared_ptr<MappedFile>& file,
                      std::size_t file_size) {
  constexpr std::size_t kSmallest = 4096;
  constexpr std::size_t kAlignment = 64;
  constexpr std::size_t kCompressionField = 8;
  if (const std::size_t size = archive.getRecordSize(name); file && file->data() != nullptr && size >= kSmallest) {
    const std::size_t offset = archive.getRecordOffset(name);
    if (offset % kAlignment == 0 && offset <= file_size && size <= file_size - offset &&
        file->data()[archive.getRecordHeaderOffset(name) + kCompressionField] == 0) {
      return {file->data() + offset, new std::shared_ptr(file),
              [](void* owner) { delete static_cast<std::shared_ptr<MappedFile>*>(owner); }, c10::kCPU};
    }
  }
  return std::get<0>(archive.getRecord(name));
}

}  // namespace

jit::Module map_archive(const std::filesystem::path& path, Mapping mapping) {
  const int descriptor = ::open(path.c_str(), O_RDONLY | O_CLOEXEC);
  const auto close = c10::make_scope_exit([&] { ::close(descriptor); });
  PyTorchStreamReader archive(path.string());
  struct stat opened = {};
  struct stat named = {};
  if (::fstat(descriptor, &opened) != 0 || ::stat(path.c_str(), &named) != 0 || opened.st_ino != named.st_ino) {
    fail("{} was replaced while it was being opened\n  try again", path.string());
  }
  Skeleton skeleton = skeleton_of(archive);
  const auto file_size = static_cast<std::size_t>(opened.st_size);
  const auto file = mapping == Mapping::kAttributes && skeleton.has_native
                        ? nullptr
                        : std::make_shared<MappedFile>(descriptor, file_size,
                                                       /*keeps_pages=*/skeleton.sets_state || skeleton.has_native);

  using Storages = std::vector<std::pair<std::string, c10::Storage>>;
  const auto storages_in = [&](std::string_view folder, const std::shared_ptr<MappedFile>& source) {
    Storages storages;
    for (const std::string& name : archive.getAllRecords()) {
      if (name.starts_with(folder) && name != folder) {
        storages.emplace_back(name.substr(folder.size()),
                              c10::Storage(c10::Storage::use_byte_size_t(), archive.getRecordSize(name),
                                           bytes_of(archive, name, source, file_size)));
      }
    }
    return storages;
  };
  const auto context = std::make_shared<jit::DeserializationStorageContext>();
  const auto offer = [&](const Storages& storages) {
    std::destroy_at(context.get());  // The context has no method that clears it.
    std::construct_at(context.get());
    for (const auto& each : storages) {
      context->addStorage(each.first, each.second);
    }
  };
  // The constants and the attributes both number their storages from zero, and the loader reads them in that order.
  const Storages attributes = storages_in("data/", file);
  offer(storages_in("constants/", mapping == Mapping::kAll ? file : nullptr));
  const auto bytes = std::make_shared<WatchedBytes>(std::move(skeleton.bytes));
  const auto package = std::make_shared<PyTorchStreamReader>(bytes);
  bytes->watch(package->getRecordOffset(in_package("data.pkl")), [&] { offer(attributes); });
  return jit::import_ir_module(std::make_shared<jit::CompilationUnit>(), package, context, c10::kCPU, kModule);
}

}  // namespace cleave
