#include "archive/extra_files.h"

#include <caffe2/serialize/inline_container.h>

namespace cleave {
namespace {

constexpr const char* kExtraFilesAttribute = "_cleave_extra_files";
constexpr std::string_view kExtraFolder = "extra/";

}  // namespace

void attach_extra_files(torch::jit::Module& module, const std::filesystem::path& path) {
  caffe2::serialize::PyTorchStreamReader archive(path.string());
  c10::Dict<std::string, std::string> files;
  for (const auto& [name, content] : detach_extra_files(module)) {  // A file written by Module::save has the attribute.
    files.insert(name, content);
  }
  for (const std::string& name : archive.getAllRecords()) {
    if (name.starts_with(kExtraFolder) && !name.ends_with('/')) {
      const auto [data, size] = archive.getRecord(name);
      files.insert_or_assign(name.substr(kExtraFolder.size()), std::string(static_cast<const char*>(data.get()), size));
    }
  }
  if (!files.empty()) {  // The attribute is Optional, so that a module's own `__setstate__` need not set it.
    const c10::TypePtr type =
        c10::OptionalType::create(c10::DictType::create(c10::StringType::get(), c10::StringType::get()));
    module.register_attribute(kExtraFilesAttribute, type, files);
  }
}

torch::jit::ExtraFilesMap extra_files_of(const torch::jit::Module& module) {
  torch::jit::ExtraFilesMap files;
  if (const c10::IValue attached = module.attr(kExtraFilesAttribute, c10::IValue()); attached.isGenericDict()) {
    for (const auto& entry : attached.toGenericDict()) {
      files[entry.key().toStringRef()] = entry.value().toStringRef();
    }
  }
  return files;
}

torch::jit::ExtraFilesMap detach_extra_files(torch::jit::Module& module) {
  torch::jit::ExtraFilesMap files = extra_files_of(module);
  if (module.hasattr(kExtraFilesAttribute)) {
    module.setattr(kExtraFilesAttribute, c10::IValue());
  }
  return files;
}

}  // namespace cleave
