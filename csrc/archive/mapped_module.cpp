// LibTorch's loader takes ready storages only for a module inside a torch.package. So the file's code and pickles are
// put into such an archive in memory, and its tensors are offered as storages on the mapped file.

#include "archive/mapped_module.h"

#include <caffe2/serialize/inline_container.h>
#include <fmt/format.h>
#include <torch/csrc/jit/serialization/import.h>
#include <torch/csrc/jit/serialization/storage_context.h>

#include <functional>
#include <memory>

#include "archive/mapped_archive.h"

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

}  // namespace

jit::Module map_archive(const std::filesystem::path& path, Mapping mapping, std::optional<c10::Device> location) {
  MappedArchive archive(path);
  Skeleton skeleton = skeleton_of(archive.reader());
  using Storages = std::vector<std::pair<std::string, c10::Storage>>;
  const auto storages_in = [&](std::string_view folder) {
    Storages storages;
    for (const std::string& name : archive.reader().getAllRecords()) {
      if (name.starts_with(folder) && name != folder) {
        storages.emplace_back(name.substr(folder.size()), archive.storage(name));
      }
    }
    return storages;
  };
  const bool keeps_pages = skeleton.sets_state || skeleton.has_native;
  if (mapping == Mapping::kAll) {
    archive.map(keeps_pages);
  }
  const Storages constants = storages_in("constants/");
  if (mapping == Mapping::kAttributes && !skeleton.has_native) {
    archive.map(keeps_pages);
  }
  const Storages attributes = storages_in("data/");

  const auto context = std::make_shared<jit::DeserializationStorageContext>();
  const auto offer = [&](const Storages& storages) {
    std::destroy_at(context.get());  // The context has no method that clears it.
    std::construct_at(context.get());
    for (const auto& each : storages) {
      context->addStorage(each.first, each.second);
    }
  };
  // The constants and the attributes both number their storages from zero, and the loader reads them in that order.
  offer(constants);
  const auto bytes = std::make_shared<WatchedBytes>(std::move(skeleton.bytes));
  const auto package = std::make_shared<PyTorchStreamReader>(bytes);
  bytes->watch(package->getRecordOffset(in_package("data.pkl")), [&] { offer(attributes); });
  return jit::import_ir_module(std::make_shared<jit::CompilationUnit>(), package, context, location, kModule);
}

}  // namespace cleave
