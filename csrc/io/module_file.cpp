#include "io/module_file.h"

#include <caffe2/serialize/inline_container.h>
#include <torch/csrc/jit/serialization/export.h>
#include <torch/csrc/jit/serialization/import.h>

#include <algorithm>
#include <array>
#include <set>

#include "core/fail.h"
#include "core/progress.h"
#include "core/text.h"
#include "io/files.h"
#include "transform/relocate.h"

namespace cleave {
namespace {

namespace fs = std::filesystem;
using caffe2::serialize::PyTorchStreamReader;

constexpr const char* kObjectsRecord = "data.pkl";

/// A short string as the pickler writes it: the opcode BINUNICODE, four bytes of length, and the text.
std::string pickled(const std::string& text) {
  return std::string{'X', static_cast<char>(text.size()), 0, 0, 0} + text;
}

std::string record(PyTorchStreamReader& archive, const std::string& name) {
  const auto [data, size] = archive.getRecord(name);
  return {static_cast<const char*>(data.get()), size};
}

void check_archive(const fs::path& path) {
  const auto refuse = [&](std::string_view what, std::string_view remedy) {
    fail("{} is {}\n  {}", path.string(), what, remedy);
  };
  constexpr std::string_view kExport = "give a file that torch.jit.save wrote, of a scripted or traced model";
  const std::string start = read_file(path, "model", 64);
  if (start.starts_with("version https://git-lfs")) {
    refuse("a git-lfs pointer, not the model itself", "fetch the model with git lfs pull");
  }
  if (!start.starts_with("PK")) {
    refuse(start.empty() ? "empty" : "not a TorchScript file", kExport);
  }
  bool has_code = false;
  try {
    has_code = PyTorchStreamReader(path.string()).hasRecord("constants.pkl");
  } catch (const c10::Error&) {
    refuse("damaged or cut off, or an archive of another kind", "copy or export the model again");
  }
  if (!has_code) {
    refuse("a PyTorch archive without TorchScript code, such as a checkpoint or a .pt2 file", kExport);
  }
}

[[noreturn]] void explain_load_failure(const fs::path& path, std::string_view message) {
  for (const std::string_view marker : {"Unknown builtin op: ", "Unknown type name '__torch__.torch.classes."}) {
    if (const std::size_t at = message.find(marker); at != std::string_view::npos) {
      const std::string_view rest = message.substr(at + marker.size());
      const std::string_view name = rest.substr(0, std::min(rest.find(".\n"), rest.find_first_of("'\n")));
      if (name.starts_with("aten::") || name.starts_with("prim::")) {
        fail("{} uses {}, which this LibTorch lacks\n  build Cleave with the PyTorch that saved the file",
             path.string(), name);
      }
      fail(
          "{} uses the custom operator {}, which is not loaded\n  load its library with --load-library or "
          "cleave::load_library{}",
          path.string(), name, name.starts_with("torchvision::") ? "; it is _C.so in the torchvision package" : "");
    }
  }
  const std::string cause = root_cause(message);
  const bool lacks_device = std::ranges::any_of(std::array{"cuda", "device", "driver"}, [&](const char* word) {
    return lower_case(cause).find(word) != std::string::npos;
  });
  fail("cannot load {}: {}\n  {}", path.string(), cause.substr(0, 200),
       lacks_device ? "if this machine lacks the file's devices, load it with the map location cpu"
                    : "the file may be damaged, or from a newer PyTorch; export it again");
}

class WrittenFile final : public caffe2::serialize::ReadAdapterInterface {
 public:
  explicit WrittenFile(const AtomicFile& file) : file_(file) {}
  [[nodiscard]] std::size_t size() const override { return file_.size(); }
  std::size_t read(std::uint64_t position, void* data, std::size_t size, const char* /*what*/) const override {
    return file_.read(position, data, size);
  }

 private:
  const AtomicFile& file_;
};

std::function<std::size_t(const void*, std::size_t)> writer_to(AtomicFile& file, Progress& progress) {
  return [&file, &progress](const void* data, std::size_t size) {
    file.write(data, size);
    progress.advance(static_cast<Bytes>(size));
    return size;
  };
}

/// Copies an archive, with the stand-ins for the given simulated devices renamed.
void rename_locations(const AtomicFile& draft, const std::set<c10::DeviceIndex>& indices, AtomicFile& file,
                      Progress& progress) {
  PyTorchStreamReader reader(std::make_shared<WrittenFile>(draft));
  caffe2::serialize::PyTorchStreamWriter writer(writer_to(file, progress));
  for (const std::string& name : reader.getAllRecords()) {
    if (name == kObjectsRecord) {
      std::string objects = record(reader, name);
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

bool is_archive(const fs::path& path) {
  return read_file(path, "file", 2) == "PK";
}

torch::jit::Module read_module(const fs::path& path, std::optional<c10::Device> map_location) {
  check_archive(path);
  try {
    return torch::jit::load(path.string(), map_location);
  } catch (const std::exception& error) {
    explain_load_failure(path, error.what());
  }
}

bool uses_simulated_devices(const fs::path& path) {
  try {
    PyTorchStreamReader archive(path.string());
    const std::string objects = record(archive, kObjectsRecord);
    using namespace std::string_view_literals;
    return objects.find("\0\0\0privateuseone:"sv) != std::string::npos ||
           objects.find("\0\0\0sim:"sv) != std::string::npos;
  } catch (const c10::Error&) {
    return false;
  }
}

void write_module(const torch::jit::Module& module, const fs::path& path) {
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
  const torch::jit::Module labelled = copy(module._ivalue()).toModule();

  Progress progress("writing", simulated.empty() ? bytes : 2 * bytes);
  AtomicFile draft(path);
  torch::jit::ExportModule(labelled, writer_to(draft, progress));
  draft.check();
  if (simulated.empty()) {
    draft.commit();
    return;
  }
  AtomicFile file(path);
  rename_locations(draft, simulated, file, progress);
  file.commit();
}

}  // namespace cleave
