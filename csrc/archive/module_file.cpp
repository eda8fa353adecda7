#include "archive/module_file.h"

#include <caffe2/serialize/inline_container.h>
#include <torch/csrc/jit/serialization/import.h>

#include <algorithm>
#include <array>

#include "archive/extra_files.h"
#include "support/fail.h"
#include "support/files.h"
#include "support/text.h"

namespace cleave {
namespace {

namespace fs = std::filesystem;
using caffe2::serialize::PyTorchStreamReader;

constexpr std::string_view kExport =
    "load the model in PyTorch 2.15 or earlier, script or trace it, and write it with torch.jit.save";

void check_archive(const fs::path& path) {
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
    refuse(is_long && start[0] == '\x08' && start[2] == '\x12' ? "an ONNX model, not a TorchScript file"
           : is_long && start[7] == '\0' && start[8] == '{'    ? "a safetensors file, which has weights and no code"
           : start.starts_with('\x80')                         ? "a pickle or an old checkpoint, not a TorchScript file"
                                                               : "not a TorchScript file");
  }
  try {
    PyTorchStreamReader archive(path.string());
    if (archive.hasRecord("bytecode.pkl")) {
      refuse(kMobile, kBeforeMobile);
    }
    if (!archive.hasRecord("constants.pkl")) {
      refuse(archive.hasRecord("data.pkl")
                 ? "a checkpoint from torch.save, such as a state_dict, without TorchScript code"
             : archive.hasRecord("archive_format") ? "a .pt2 file from torch.export, not a TorchScript file"
                                                   : "a PyTorch archive without TorchScript code");
    }
  } catch (const c10::Error&) {
    refuse("damaged or cut off, or an archive of another kind", "copy or export the model again");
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

/// Whether data.pkl has a short string with this prefix. Its 4-byte length comes first, and so ends in three zeros.
bool has_pickled_text(const fs::path& path, std::string_view start) {
  try {
    PyTorchStreamReader archive(path.string());
    const auto [data, size] = archive.getRecord("data.pkl");
    return std::string_view(static_cast<const char*>(data.get()), size).find(std::string(3, '\0').append(start)) !=
           std::string_view::npos;
  } catch (const c10::Error&) {
    return false;
  }
}

}  // namespace

bool is_archive(const fs::path& path) {
  return read_start(path, "file", 2) == "PK";
}

torch::jit::Module read_module(const fs::path& path, std::optional<c10::Device> map_location) {
  check_archive(path);
  try {
    torch::jit::Module module = torch::jit::load(path.string(), map_location);
    attach_extra_files(module, path);
    return module;
  } catch (const std::exception& error) {
    explain_load_failure(path, error.what());
  }
}

torch::jit::Module map_module(const fs::path& path, Mapping mapping) {
  check_archive(path);
  try {
    torch::jit::Module module = map_archive(path, mapping);
    attach_extra_files(module, path);
    return module;
  } catch (const std::exception& error) {
    explain_load_failure(path, error.what());
  }
}

bool uses_simulated_devices(const fs::path& path) {
  return has_pickled_text(path, "privateuseone:") || has_pickled_text(path, "sim:");
}

bool has_attribute(const fs::path& path, std::string_view name) {
  return has_pickled_text(path, name);
}

}  // namespace cleave
