#pragma once

#include <torch/csrc/jit/api/compilation_unit.h>

#include <exception>
#include <span>

namespace cleave {

/// Why a step has no outputs. Of several, the earliest step's is what the method itself would have raised.
struct Failure {
  std::size_t step = SIZE_MAX;
  std::exception_ptr error{};
};

/// What one rank tells another.
struct Parcel {
  enum class Kind : std::uint8_t {
    kStep,     ///< A step of a request has ended.
    kBeat,     ///< The sender is alive.
    kGoodbye,  ///< It has closed, and sends no more.
    kFault,    ///< Likewise, for the reason in the text.
  };

  Kind kind = Kind::kBeat;
  std::int64_t request = 0;
  std::size_t step = 0;
  std::size_t failed_step = SIZE_MAX;
  std::string text{};  ///< The step's values or its error, pickled.
  /// Those that the text refers to. Each is dense, or else hollow: it has a shape, a dtype and a device, and no data.
  std::vector<at::Tensor> tensors{};
  std::vector<c10::Device> origins{};  ///< Where each tensor was.
};

at::Tensor hollow(c10::IntArrayRef sizes, c10::ScalarType dtype, c10::Device device);
bool is_hollow(const at::Tensor& tensor);

/// Throws for a value that cannot leave its process.
Parcel pack(std::vector<c10::IValue> values);
Parcel pack(const Failure& failure);

/// `unit` has the classes that the values may be of.
std::vector<c10::IValue> unpack_values(const Parcel& parcel, const std::shared_ptr<torch::jit::CompilationUnit>& unit);
Failure unpack_failure(const Parcel& parcel);

}  // namespace cleave
