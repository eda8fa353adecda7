#include "runtime/transport/message.h"

#include <ATen/ops/zeros.h>
#include <torch/csrc/jit/frontend/script_type_parser.h>
#include <torch/csrc/jit/runtime/jit_exception.h>
#include <torch/csrc/jit/serialization/import.h>
#include <torch/csrc/jit/serialization/pickle.h>

#include "ir/values.h"
#include "support/fail.h"
#include "transform/split/relocate.h"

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

Message pack(std::vector<c10::IValue> values) {
  for (c10::IValue& value : values) {
    if (value.tagKind() == "Uninitialized") {
      value = c10::IValue();  // Nothing will read it.
    }
  }
  Message message{Message::Kind::kSegment};
  const std::vector<char> bytes = jit::pickle(c10::ivalue::Tuple::create(std::move(values)), &message.tensors);
  message.text.assign(bytes.begin(), bytes.end());
  for (at::Tensor& tensor : message.tensors) {
    message.origins.push_back(tensor.defined() ? tensor.device() : c10::kCPU);
    if (!tensor.defined() || is_hollow(tensor)) {
      continue;
    }
    if (!is_plain(tensor)) {
      fail(
          "a sparse, quantized or nested tensor cannot go to another rank\n  keep its operators on one, with "
          "keep_together or pin");
    }
    tensor = tensor.resolve_conj().resolve_neg();
    if (!tensor.is_non_overlapping_and_dense()) {
      tensor = tensor.clone();
    }
  }
  return message;
}

Message pack(const Failure& failure) {
  Message message;
  try {
    std::rethrow_exception(failure.error);
  } catch (const jit::JITException& error) {
    message = pack(std::vector<c10::IValue>{error.what(), error.getPythonClassName(), error.getOriginalMsg()});
  } catch (const std::exception& error) {
    message = pack(std::vector<c10::IValue>{error.what()});
  }
  message.failed_segment = failure.segment;
  return message;
}

std::vector<c10::IValue> unpack_values(const Message& message, const std::shared_ptr<jit::CompilationUnit>& unit) {
  const auto find_type = [&](const c10::QualifiedName& name) {
    return c10::StrongTypePtr(
        unit, jit::ScriptTypeParser(std::make_shared<ClassResolver>(unit)).parseType(name.qualifiedName()));
  };
  return jit::unpickle(message.text.data(), message.text.size(), jit::ObjLoaderFunc, find_type, message.tensors)
      .toTupleRef()
      .elements()
      .vec();
}

Failure unpack_failure(const Message& message) {
  const std::vector<c10::IValue> texts = unpack_values(message, nullptr);
  if (texts.size() == 1) {
    return {message.failed_segment, std::make_exception_ptr(std::runtime_error(texts[0].toStringRef()))};
  }
  return {message.failed_segment,
          std::make_exception_ptr(jit::JITException(texts.at(0).toStringRef(), texts.at(1).toOptional<std::string>(),
                                                    texts.at(2).toOptional<std::string>()))};
}

}  // namespace cleave
