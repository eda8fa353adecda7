#pragma once

#include <torch/csrc/jit/api/compilation_unit.h>

#include <exception>
#include <span>

namespace cleave {

/// Why a segment has no outputs. Of several, the earliest segment's is what the method itself would have raised.
struct Failure {
  std::size_t segment = SIZE_MAX;
  std::exception_ptr error{};
};

/// What one rank tells another.
struct Message {
  enum class Kind : std::uint8_t {
    kSegment,  ///< A segment of a request has ended.
    kBeat,     ///< The sender is alive.
    kGoodbye,  ///< It has closed, and sends no more.
    kFault,    ///< Likewise, for the reason in the text.
  };

  Kind kind = Kind::kBeat;
  std::int64_t request = 0;
  std::size_t segment = 0;
  std::size_t failed_segment = SIZE_MAX;
  std::string text{};  ///< The segment's values or its error, pickled.
  /// Those that the text refers to. Each is dense, or else hollow: it has a shape, a dtype and a device, and no data.
  std::vector<at::Tensor> tensors{};
  std::vector<c10::Device> origins{};  ///< Where each tensor was.
};

at::Tensor hollow(c10::IntArrayRef sizes, c10::ScalarType dtype, c10::Device device);
bool is_hollow(const at::Tensor& tensor);

/// Throws for a value that cannot leave its process.
Message pack(std::vector<c10::IValue> values);
Message pack(const Failure& failure);

/// `unit` has the classes that the values may be of.
std::vector<c10::IValue> unpack_values(const Message& message,
                                       const std::shared_ptr<torch::jit::CompilationUnit>& unit);
Failure unpack_failure(const Message& message);

}  // namespace cleave
