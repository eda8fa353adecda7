#pragma once

#include <torch/csrc/jit/api/compilation_unit.h>

#include <exception>

namespace cleave {

/// The error that kept a segment from making outputs. The earliest segment's is what the unsplit method would raise.
struct Failure {
  std::size_t segment = SIZE_MAX;
  std::exception_ptr error{};
};

/// What one rank tells another.
struct Message {
  enum class Kind : std::uint8_t {
    kSegment,  ///< A segment of a request has ended.
    kBeat,     ///< The sender is alive.
    kGoodbye,  ///< The sender has closed, and sends no more.
    kFault,    ///< The pipeline has failed for the reason in `text`, and the sender sends no more.
  };

  Kind kind = Kind::kBeat;
  std::int64_t request = 0;
  std::size_t segment = 0;
  std::size_t failed_segment = SIZE_MAX;
  std::string text{};  ///< The segment's values or its error, pickled.
  /// The tensors that `text` refers to. Each is dense, or hollow: it has a shape, a dtype and a device, but no data.
  std::vector<at::Tensor> tensors{};
  std::vector<c10::Device> origins{};  ///< Each tensor's device on the sender.
};

at::Tensor hollow(c10::IntArrayRef sizes, c10::ScalarType dtype, c10::Device device);
bool is_hollow(const at::Tensor& tensor);

/// Pickles a segment's outputs into a message. Throws for a value that cannot leave its process.
Message pack(std::vector<c10::IValue> values);
Message pack(const Failure& failure);

/// Unpickles a message's values. `unit` defines the TorchScript classes of any objects among them.
std::vector<c10::IValue> unpack_values(const Message& message,
                                       const std::shared_ptr<torch::jit::CompilationUnit>& unit);
Failure unpack_failure(const Message& message);

}  // namespace cleave
