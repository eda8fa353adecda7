#include "archive/module_file.h"

#include <caffe2/serialize/inline_container.h>
#include <torch/csrc/jit/serialization/import.h>

#include <algorithm>
#include <array>
#include <set>

#include "archive/exported_file.h"
#include "archive/extra_files.h"
#include "archive/mapped_archive.h"
#include "support/fail.h"
#include "support/files.h"
#include "support/text.h"
#include "transform/split/rewrite.h"
#include "transform/stream/fetches.h"
#include "transform/stream/file_weights.h"

namespace cleave {
namespace {

namespace fs = std::filesystem;
using caffe2::serialize::PyTorchStreamReader;

constexpr std::string_view kExport =
    "load the model in PyTorch, export it with torch.export.export, and write that with torch.export.save";

/// How a split's plan shows in its file, if it leaves a weight there.
constexpr std::string_view kDiskHome = "\"file_bytes\":";

enum class Format : std::uint8_t { kTorchScript, kExported };

Format format_of(const fs::path& path) {
  const auto refuse = [&](std::string_view what, std::string_view remedy = kExport) {
    fail("{} is {}\n  {}", path.string(), what, remedy);
  };
  const std::string start = read_start(path, "model", 64);
  if (start.empty()) {
    refuse("empty", "copy or export the model again");
  }
  if (start.starts_with("version https://git-lfs")) {
    refuse("a git-lfs pointer, not the model itself", "fetch the model with git lfs pull");
  }
  constexpr std::string_view kMobile = "a mobile file, whose bytecode Cleave cannot keep";
  constexpr std::string_view kBeforeMobile = "use the TorchScript file that it was made from";
  if (start.find("PTMF") == 4) {
    refuse(kMobile, kBeforeMobile);
  }
  if (!start.starts_with("PK")) {
    const bool is_long = start.size() > 8;
    refuse(is_long && start[0] == '\x08' && start[2] == '\x12' ? "an ONNX model, not a .pt2 or TorchScript file"
           : is_long && start[7] == '\0' && start[8] == '{'    ? "a safetensors file, which has weights and no code"
           : start.starts_with('\x80') ? "a pickle or an old checkpoint, not a .pt2 or TorchScript file"
                                       : "not a .pt2 or TorchScript file");
  }
  try {
    PyTorchStreamReader archive(path.string());
    if (archive.hasRecord("bytecode.pkl")) {
      refuse(kMobile, kBeforeMobile);
    }
    if (archive.hasRecord("archive_format")) {
      return Format::kExported;
    }
    if (!archive.hasRecord("constants.pkl")) {
      refuse(archive.hasRecord("data.pkl")
                 ? "a checkpoint from torch.save, such as a state_dict, without the model's code"
                 : "a PyTorch archive without the model's code");
    }
  } catch (const c10::Error&) {
    refuse("damaged or cut off, or an archive of another kind", "copy or export the model again");
  }
  return Format::kTorchScript;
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
          path.string(), name,
          name.starts_with("torchvision::") ? "; it is _C.so or _C_stable.so in the torchvision package" : "");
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

jit::Module import_file(const fs::path& path, const ExportedLoad& how) {
  constexpr std::size_t kLongestCause = 300;
  constexpr std::string_view kDamaged = "the file may be damaged, or from a newer PyTorch; export it again";
  try {
    jit::Module module = read_exported(path, how);
    attach_extra_files(module, path);
    return module;
  } catch (const Error& error) {
    const std::string_view message = error.what();
    const std::size_t end = message.rfind("\n  ");
    fail("cannot load {}: {}\n  {}", path.string(), one_line(message.substr(0, std::min(end, kLongestCause))),
         end == std::string_view::npos ? kDamaged : message.substr(end + 3, kLongestCause));
  } catch (const std::exception& error) {
    explain_load_failure(path, error.what());
  }
}

/// Whether a record of an archive contains one of these texts. False if it cannot be read.
bool has_text(const fs::path& path, const char* record, const std::vector<std::string>& texts) {
  try {
    PyTorchStreamReader archive(path.string());
    const auto [data, size] = archive.getRecord(record);
    const std::string_view content(static_cast<const char*>(data.get()), size);
    return std::ranges::any_of(texts,
                               [&](const std::string& text) { return content.find(text) != std::string_view::npos; });
  } catch (const c10::Error&) {
    return false;
  }
}

/// Loads a split that offloads weights. Those that its plan leaves in a file stay in this one.
jit::Module read_offloading_split(const fs::path& path, std::optional<c10::Device> location) {
  const jit::Module mapped = map_archive(path, Mapping::kAttributes, location);
  const c10::IValue listed = mapped.attr(kInFileAttribute, c10::List<std::string>());
  std::set<std::string> paths;
  for (const c10::IValue& each : listed.toListRef()) {
    paths.insert(each.toStringRef());
  }
  std::set<const c10::StorageImpl*> in_file;
  for (const jit::NameValue& attribute : mapped.named_attributes()) {
    for_each_tensor(paths.contains(attribute.name) ? attribute.value : c10::IValue(), [&](const at::Tensor& tensor) {
      in_file.insert(is_plain(tensor) ? tensor.storage().unsafeGetStorageImpl() : nullptr);
    });
  }
  Relocator relocator(Relocation::kCopy, /*spares_pages=*/true);
  jit::Module module =
      DeepCopy([&](const at::Tensor& tensor) {
        return tensor.is_cpu() && is_plain(tensor)
                   ? relocator(tensor, c10::kCPU, in_file.contains(tensor.storage().unsafeGetStorageImpl()))
                   : tensor;
      })(mapped._ivalue())
          .toModule();
  if (const c10::IValue plan = module.attr(kPlanAttribute, c10::IValue()); plan.isString()) {
    check_room_without_file(relocator, spare_on_host(Plan::from_json(plan.toStringRef())));
  }
  return module;
}

/// The start of a short string in a pickle. Its 4-byte length comes first, and so ends in three zeros.
std::string pickled_start(std::string_view start) {
  return std::string(3, '\0').append(start);
}

}  // namespace

bool is_archive(const fs::path& path) {
  return read_start(path, "file", 2) == "PK";
}

torch::jit::Module read_module(const fs::path& path, std::optional<c10::Device> map_location) {
  if (format_of(path) == Format::kExported) {
    return import_file(path, {.location = map_location});
  }
  try {
    const bool may_map =
        map_location.value_or(c10::kCPU).is_cpu() && has_text(path, "data.pkl", {std::string(kDiskHome)});
    torch::jit::Module module =
        may_map ? read_offloading_split(path, map_location) : torch::jit::load(path.string(), map_location);
    attach_extra_files(module, path);
    run_fetches_ahead(module);
    return module;
  } catch (const Error&) {
    throw;
  } catch (const std::exception& error) {
    explain_load_failure(path, error.what());
  }
}

torch::jit::Module map_module(const fs::path& path, Mapping mapping) {
  if (format_of(path) == Format::kExported) {
    return import_file(path, {.is_mapped = true, .location = c10::kCPU});
  }
  try {
    torch::jit::Module module = map_archive(path, mapping);
    attach_extra_files(module, path);
    return module;
  } catch (const std::exception& error) {
    explain_load_failure(path, error.what());
  }
}

std::optional<std::pair<jit::Module, Plan>> map_source_of_placed(const fs::path& path) {
  if (format_of(path) != Format::kExported || !PyTorchStreamReader(path.string()).hasRecord(kPlanRecord)) {
    return std::nullopt;
  }
  return std::pair(import_file(path, {.is_mapped = true, .location = c10::kCPU, .as_before_placing = true}),
                   Plan::from_json(MappedArchive(path).text(kPlanRecord)));
}

bool uses_simulated_devices(const fs::path& path) {
  return has_text(path, "data.pkl", {pickled_start("privateuseone:"), pickled_start("sim:")}) ||
         has_text(path, kProgramRecord, {R"("type":"privateuseone")", R"("type": "sim")"});
}

bool has_attribute(const fs::path& path, std::string_view name) {
  return has_text(path, "data.pkl", {pickled_start(name)});
}

}  // namespace cleave
