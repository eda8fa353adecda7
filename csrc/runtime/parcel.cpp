#include "runtime/parcel.h"

#include <ATen/ops/zeros.h>
#include <torch/csrc/jit/frontend/script_type_parser.h>
#include <torch/csrc/jit/runtime/jit_exception.h>
#include <torch/csrc/jit/serialization/import.h>
#include <torch/csrc/jit/serialization/pickle.h>

#include "analysis/values.h"
#include "core/fail.h"
#include "transform/relocate.h"

namespace cleave {

namespace jit = torch::jit;

namespace {

class ClassResolver : public jit::Resolver {
 public:
  explicit ClassResolver(std::shared_ptr<jit::CompilationUnit> unit) : unit_(std::move(unit)) {}

  c10::TypePtr resolveType(const std::string& name, const jit::SourceRange& /*place*/) override {
    return unit_ == nullptr ? nullptr : unit_->get_type(c10::QualifiedName(name));
  }

 private:
  std::shared_ptr<jit::CompilationUnit> unit_;
};

}  // namespace

at::Tensor hollow(c10::IntArrayRef sizes, c10::ScalarType dtype, c10::Device device) {
  return claim_device(at::zeros({}, dtype).expand(sizes), device);
}

bool is_hollow(const at::Tensor& tensor) {
  return only_claims_its_device(tensor);
}

Parcel pack(std::vector<c10::IValue> values) {
  for (c10::IValue& value : values) {
    value = value.tagKind() == "Uninitialized" ? c10::IValue() : std::move(value);  // Nothing will read it.
  }
  Parcel parcel{Parcel::Kind::kStep};
  const std::vector<char> bytes = jit::pickle(c10::ivalue::Tuple::create(std::move(values)), &parcel.tensors);
  parcel.text.assign(bytes.begin(), bytes.end());
  for (at::Tensor& tensor : parcel.tensors) {
    parcel.origins.push_back(tensor.defined() ? tensor.device() : c10::kCPU);
    if (!tensor.defined() || is_hollow(tensor)) {
      continue;
    }
    if (!is_plain(tensor)) {
      fail(
          "a sparse, quantized or nested tensor cannot go to another rank\n  keep its operators on one, with "
          "keep_together or pin");
    }
    tensor = tensor.resolve_conj().resolve_neg();
    tensor = tensor.is_non_overlapping_and_dense() ? tensor : tensor.clone();
  }
  return parcel;
}

Parcel pack(const Failure& failure) {
  Parcel parcel;
  try {
    std::rethrow_exception(failure.error);
  } catch (const jit::JITException& error) {
    parcel = pack(std::vector<c10::IValue>{error.what(), error.getPythonClassName(), error.getOriginalMsg()});
  } catch (const std::exception& error) {
    parcel = pack(std::vector<c10::IValue>{error.what()});
  }
  parcel.failed_step = failure.step;
  return parcel;
}

std::vector<c10::IValue> unpack_values(const Parcel& parcel, const std::shared_ptr<jit::CompilationUnit>& unit) {
  const auto find_type = [&](const c10::QualifiedName& name) {
    return c10::StrongTypePtr(
        unit, jit::ScriptTypeParser(std::make_shared<ClassResolver>(unit)).parseType(name.qualifiedName()));
  };
  return jit::unpickle(parcel.text.data(), parcel.text.size(), jit::ObjLoaderFunc, find_type, parcel.tensors)
      .toTupleRef()
      .elements()
      .vec();
}

Failure unpack_failure(const Parcel& parcel) {
  const std::vector<c10::IValue> texts = unpack_values(parcel, nullptr);
  if (texts.size() == 1) {
    return {parcel.failed_step, std::make_exception_ptr(std::runtime_error(texts[0].toStringRef()))};
  }
  return {parcel.failed_step,
          std::make_exception_ptr(jit::JITException(texts.at(0).toStringRef(), texts.at(1).toOptional<std::string>(),
                                                    texts.at(2).toOptional<std::string>()))};
}

}  // namespace cleave
