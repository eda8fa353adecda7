#include "archive/module_writer.h"

#include <caffe2/serialize/in_memory_adapter.h>
#include <caffe2/serialize/inline_container.h>
#include <torch/csrc/jit/serialization/export.h>

#include <set>
#include <unordered_set>

#include "archive/extra_files.h"
#include "archive/mapped_file.h"
#include "support/progress.h"
#include "transform/split/relocate.h"
#include "transform/stream/file_weights.h"

namespace cleave {
namespace {

/// LibTorch's writer compares each class with all the others, which takes minutes for tens of thousands.
bool has_many_classes(const jit::Module& module) {
  constexpr std::size_t kMany = 1000;
  std::unordered_set<const c10::ClassType*> classes;
  for (const jit::Module& each : module.modules()) {
    classes.insert(each.type().get());
  }
  return classes.size() > kMany;
}

/// A short string as the pickler writes it: the opcode BINUNICODE, four bytes of length, and the text.
std::string pickled(const std::string& text) {
  return std::string{'X', static_cast<char>(text.size()), 0, 0, 0} + text;
}

std::function<std::size_t(const void*, std::size_t)> writer_to(AtomicFile& file, Progress& progress) {
  return [&file, &progress](const void* data, std::size_t size) {
    file.write(data, size);
    progress.advance(static_cast<Bytes>(size));
    return size;
  };
}

/// Copies an archive, and renames the placeholder devices (kSimStandIn) with these indices to `privateuseone:N`.
void rename_locations(const AtomicFile& draft, const std::set<c10::DeviceIndex>& indices, AtomicFile& file,
                      Progress& progress) {
  const MappedFile bytes(draft.descriptor(), draft.size());
  TORCH_CHECK(bytes.data() != nullptr, "its folder cannot map files, which simulated devices need");
  caffe2::serialize::PyTorchStreamReader reader(
      std::make_shared<caffe2::serialize::MemoryReadAdapter>(bytes.data(), draft.size()));
  caffe2::serialize::PyTorchStreamWriter writer(writer_to(file, progress));
  for (const std::string& name : reader.getAllRecords()) {
    if (name.starts_with("data/") || name.starts_with("constants/")) {
      writer.writeRecord(name, bytes.data() + reader.getRecordOffset(name), reader.getRecordSize(name));
    } else if (name == "data.pkl") {
      std::string objects(bytes.data() + reader.getRecordOffset(name), reader.getRecordSize(name));
      for (const c10::DeviceIndex index : indices) {
        const std::string from = pickled(c10::Device(kSimStandIn, index).str());
        objects.replace(objects.find(from), from.size(), pickled(fmt::format("privateuseone:{:d}", index)));
      }
      writer.writeRecord(name, objects.data(), objects.size());
    } else if (name != caffe2::serialize::kSerializationIdRecordName) {
      const auto [data, size] = reader.getRecord(name);
      writer.writeRecord(name, data.get(), size, /*compress=*/name.starts_with("code/"));
    }
  }
  writer.writeEndOfFile();
}

}  // namespace

std::unique_ptr<AtomicFile> draft_module(const torch::jit::Module& module, const std::filesystem::path& path) {
  check_files(module);
  Relocator label(Relocation::kLabel);
  std::set<c10::DeviceIndex> simulated;
  Bytes bytes = 0;
  DeepCopy copy([&](const at::Tensor& tensor) {
    bytes += is_plain(tensor) ? dense_bytes(tensor) : 0;
    at::Tensor result = is_simulated(tensor.device()) ? label(tensor, tensor.device()) : tensor;
    if (result.device().type() == kSimStandIn) {
      simulated.insert(result.device().index());
    }
    return result;
  });
  torch::jit::Module labelled = copy((has_many_classes(module) ? share_classes(module) : module)._ivalue()).toModule();

  Progress progress("writing", simulated.empty() ? bytes : 2 * bytes);
  auto file = std::make_unique<AtomicFile>(path);
  const torch::jit::ExtraFilesMap extra_files = detach_extra_files(labelled);
  torch::jit::ExportModule(labelled, writer_to(*file, progress), extra_files);
  file->check();
  if (!simulated.empty()) {
    const std::unique_ptr<AtomicFile> draft = std::exchange(file, std::make_unique<AtomicFile>(path));
    rename_locations(*draft, simulated, *file, progress);
  }
  file->flush();
  return file;
}

}  // namespace cleave
