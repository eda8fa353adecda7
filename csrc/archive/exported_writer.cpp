#include <caffe2/serialize/inline_container.h>

#include "archive/exported_file.h"
#include "archive/extra_files.h"
#include "support/files.h"
#include "support/interrupt.h"
#include "support/progress.h"
#include "transform/placed/graph_editor.h"

namespace cleave {
namespace {

using exported::PlacedProgram;

/// A weight's entry in its folder's table.
Json entry_for(const PlacedProgram::Weight& weight, const std::string& record) {
  const auto size = [](std::int64_t each) { return Json{{"as_int", each}}; };
  const at::Tensor& tensor = weight.tensor;
  return {{"path_name", record},
          {"is_param", weight.spec.is_parameter},
          {"use_pickle", false},
          {"tensor_meta",
           {{"dtype", exported::number_of(tensor.scalar_type())},
            {"sizes", c10::fmap(tensor.sizes(), size)},
            {"requires_grad", tensor.requires_grad()},
            {"device", exported::json_of(weight.home)},
            {"strides", c10::fmap(tensor.strides(), size)},
            {"storage_offset", size(tensor.storage_offset())},
            {"layout", exported::kStridedLayout}}}};
}

/// The bytes of all the storages. Throws for weights that the format cannot hold.
Bytes checked_bytes(const PlacedProgram& program) {
  std::unordered_map<const c10::StorageImpl*, const PlacedProgram::Weight*> owners;
  Bytes bytes = 0;
  for (const PlacedProgram::Weight& weight : program.weights) {
    require_data(weight.tensor);
    const auto [owner, is_new] = owners.try_emplace(weight.tensor.storage().unsafeGetStorageImpl(), &weight);
    bytes += is_new ? static_cast<Bytes>(weight.tensor.storage().nbytes()) : 0;
    if (owner->second->spec.is_persistent != weight.spec.is_persistent) {
      fail(
          "a .pt2 file cannot express that '{}' and '{}' share memory, as only one is in the state_dict\n  write a "
          "TorchScript split, such as split.pt",
          owner->second->spec.path, weight.spec.path);
    }
  }
  return bytes;
}

void write_weights(const PlacedProgram& program, bool persistent, caffe2::serialize::PyTorchStreamWriter& writer) {
  const std::string folder = persistent ? kWeightsFolder : kConstantsFolder;
  std::unordered_map<const c10::StorageImpl*, std::string> records;
  std::vector<std::pair<std::string, Json>> table;
  for (const PlacedProgram::Weight& weight : program.weights) {
    if (weight.spec.is_persistent != persistent) {
      continue;
    }
    const std::string name = fmt::format("{}_{}", persistent ? "weight" : "tensor", records.size());
    const auto [record, is_new] = records.try_emplace(weight.tensor.storage().unsafeGetStorageImpl(), name);
    if (is_new) {
      check_interrupt();
      const c10::Storage storage =
          StorageMover([](const at::Tensor& bytes) { return bytes.cpu(); })(weight.tensor).storage();
      writer.writeRecord(folder + name, storage.data(), storage.nbytes());
    }
    table.emplace_back(weight.spec.path, entry_for(weight, record->second));
  }
  const std::string text = Json{{"config", object_of(std::move(table))}}.dump();
  writer.writeRecord(folder + (persistent ? kWeightsTable : kConstantsTable), text.data(), text.size());
}

}  // namespace

void write_exported(const jit::Module& module, const PlacedProgram& program, const Plan& plan,
                    const std::filesystem::path& path) {
  Progress progress("writing", checked_bytes(program));
  AtomicFile file(path);
  caffe2::serialize::PyTorchStreamWriter writer([&](const void* data, std::size_t size) {
    file.write(data, size);
    progress.advance(static_cast<Bytes>(size));
    return size;
  });
  const auto write = [&](const std::string& name, std::string_view text, bool compress = false) {
    writer.writeRecord(name, text.data(), text.size(), compress);
  };
  write_weights(program, /*persistent=*/true, writer);
  write_weights(program, /*persistent=*/false, writer);
  write(kProgramRecord, program.json);
  write(kSampleRecord, exported::source_of(module)->sample);
  for (const auto& [name, content] : extra_files_of(module)) {
    write("extra/" + name, content);
  }
  write(kPlanRecord, plan.to_json(), /*compress=*/true);
  write(kSourceRecord, exported::source_of(module)->program, /*compress=*/true);
  write("archive_format", "pt2");
  write("archive_version", "0");
  writer.writeEndOfFile();
  file.commit();
}

}  // namespace cleave
