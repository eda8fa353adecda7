#include <ATen/EmptyTensor.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>

#include <algorithm>

#include "archive/exported_file.h"
#include "archive/mapped_archive.h"
#include "support/fail.h"
#include "support/interrupt.h"

namespace cleave {
namespace {

/// The weights and constants of an archive, by their paths in the model.
class StoredWeights {
 public:
  StoredWeights(MappedArchive& archive, const ExportedLoad& how) : archive_(archive), how_(how) {
    for (const auto& [folder, table] :
         {std::pair(kWeightsFolder, kWeightsTable), std::pair(kConstantsFolder, kConstantsTable)}) {
      const std::string record = std::string(folder) + table;
      if (!archive.reader().hasRecord(record)) {
        fail(
            "it lacks {}, as is so when all its weights are pickled\n  load it and save it again, with a torch that "
            "Cleave supports",
            record);
      }
      const Json json = parse_json(archive.text(record), table);
      for (const auto& [path, entry] :
           JsonView(json, table)["config"].pairs([](const JsonView& each) { return &each.raw(); })) {
        entries_.emplace(path, std::pair(folder, *entry));
      }
    }
  }

  at::Tensor operator()(const std::string& path) {
    check_interrupt();
    const auto found = entries_.find(path);
    if (found == entries_.end()) {
      fail("it lacks the weight '{}'", path);
    }
    const JsonView entry(found->second.second, path);
    if (entry["use_pickle"].flag()) {
      fail("'{}' is pickled, as a tensor subclass is, and Cleave runs no pickle\n  export the model with plain tensors",
           path);
    }
    const std::string record = found->second.first + entry["path_name"].text();
    if (!archive_.reader().hasRecord(record)) {
      fail("it lacks {}, which holds '{}'", record, path);
    }
    const JsonView meta = entry["tensor_meta"];
    if (archive_.reader().getRecordSize(record) == 0) {  // All the weights of a model without data share one record.
      return tensor_without_data(meta);
    }
    at::Tensor& tensor = tensors_[record + meta.raw().dump()];  // Tied weights are one tensor.
    if (!tensor.defined()) {
      tensor = tensor_in(record, meta, path);
    }
    return tensor;
  }

 private:
  static std::vector<std::int64_t> sizes_in(const JsonView& list) {
    return list_of([](const JsonView& size) { return size["as_int"].count(); })(list);
  }

  [[nodiscard]] c10::Device device_of(const JsonView& meta) const {
    return how_.location ? *how_.location : exported::read_device(meta["device"]);
  }

  [[nodiscard]] at::Tensor tensor_without_data(const JsonView& meta) const {
    const std::vector<std::int64_t> sizes = sizes_in(meta["sizes"]);
    const c10::Device device = std::ranges::count(sizes, 0) > 0 ? device_of(meta) : at::kMeta;
    return at::empty_strided(sizes, sizes_in(meta["strides"]),
                             at::TensorOptions(device).dtype(exported::read_dtype(meta["dtype"])))
        .set_requires_grad(meta["requires_grad"].flag());
  }

  at::Tensor tensor_in(const std::string& record, const JsonView& meta, const std::string& path) {
    if (exported::read_layout(meta["layout"]) != c10::kStrided) {
      fail("'{}' is sparse, and the archive holds no more than its values\n  export the model with dense weights",
           path);
    }
    const at::ScalarType dtype = exported::read_dtype(meta["dtype"]);
    const std::vector<std::int64_t> sizes = sizes_in(meta["sizes"]);
    const std::vector<std::int64_t> strides = sizes_in(meta["strides"]);
    const std::int64_t offset = meta["storage_offset"]["as_int"].count();
    if (at::detail::computeStorageNbytes(sizes, strides, c10::elementSize(dtype), offset) >
        archive_.reader().getRecordSize(record)) {
      fail("'{}' is larger than {}, which holds it", path, record);
    }
    c10::Storage& storage = storages_[record];
    if (!storage) {
      storage = at::empty({0}, at::kByte).set_(archive_.storage(record)).to(device_of(meta)).storage();
    }
    at::Tensor tensor = at::empty({0}, at::TensorOptions(storage.device()).dtype(dtype));
    return tensor.set_(storage, offset, sizes, strides).set_requires_grad(meta["requires_grad"].flag());
  }

  MappedArchive& archive_;
  const ExportedLoad& how_;
  std::unordered_map<std::string, std::pair<std::string, Json>> entries_;  ///< Each with its folder.
  std::unordered_map<std::string, c10::Storage> storages_;
  std::unordered_map<std::string, at::Tensor> tensors_;
};

}  // namespace

jit::Module read_exported(const std::filesystem::path& path, const ExportedLoad& how) {
  MappedArchive archive(path);
  const auto has = [&](const char* record) { return archive.reader().hasRecord(record); };
  if (!has(kProgramRecord)) {
    fail(
        "it has no program called \"model\", as is so after AOTInductor or package_pt2\n  write one program with "
        "torch.export.save");
  }
  if (has("byteorder") && archive.text("byteorder") != "little") {
    fail("its weights are big-endian\n  export the model on a little-endian machine");
  }
  if (how.is_mapped) {
    archive.map(/*keeps_pages=*/false);
  }
  StoredWeights weights(archive, how);
  std::vector<exported::MethodToImport> methods(1);
  methods[0].program = archive.text(how.as_before_placing ? kSourceRecord : kProgramRecord);
  methods[0].sample = has(kSampleRecord) ? archive.text(kSampleRecord) : "";
  methods[0].weight = std::ref(weights);
  // A module that is only planned keeps the devices that its code names, which decide where random numbers are drawn.
  jit::Module module =
      exported::import_methods(std::move(methods), {.location = how.is_mapped ? std::nullopt : how.location});
  if (has(kPlanRecord) && !how.as_before_placing) {
    mark_as_split(module);
    module.register_attribute(kPlanAttribute, c10::StringType::get(), archive.text(kPlanRecord));
  }
  return module;
}

}  // namespace cleave
