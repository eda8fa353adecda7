#pragma once

#include "kernels/layers/epilogue.h"

/// A *layer* is a group that starts with a product, a convolution, a pooling or a sum over rows. Its first operations
/// are its *head*, which has a kernel in this folder. The others are the chain of its epilogue.
///
///   conv2d, batch_norm | add_, relu_        linear | gelu        matmul, div, add, softmax, matmul |
///
/// A kernel checks its arguments, and returns nullopt for any that it does not take or for which ATen would raise.
namespace cleave::layers {

enum class LayerKind : std::uint8_t {
  kLinear,
  kConvolution,
  kBatchNorm,
  kRmsNorm,
  kSoftmax,
  kBatchedProduct,  ///< Of two activations.
  kWrittenAttention,
  kAttention,
  kMultiHeadAttention,
  kEncoderLayer,
  kRecurrent,
  kLookup,
  kPooling,
  kConcatenation,
  kAnyLayout,  ///< It has no kernel: ATen's own takes turned images as they are.
};

/// Whether a layer of this kind gives its result the layout of its input, whichever that is.
inline bool keeps_layouts(std::optional<LayerKind> kind) {
  return kind == LayerKind::kPooling || kind == LayerKind::kConcatenation || kind == LayerKind::kAnyLayout;
}

struct Layer {
  LayerKind kind;
  std::size_t head = 1;  ///< The number of its operations.
  /// On the head's result. In attention that is written out, it is on the scores instead.
  std::unique_ptr<Chain> chain{};
  std::size_t softmax = 0;  ///< In such attention, that operation's index.
};

/// The layer that a recipe is, if any.
std::optional<Layer> match_layer(const Recipe& recipe);

/// The kind of layer that may start with this operation, if any.
std::optional<LayerKind> kind_of_layer(const Recipe::Operation& operation);

/// The indices of the operands that a layer which starts with this operation packs. They should be weights.
std::vector<std::size_t> packed_operands(const Recipe::Operation& operation);

/// An `embedding_bag` that reads more floats than this stays with ATen. That takes longer to start, but prefetches
/// rows.
inline constexpr std::int64_t kLargestLookup = 16 << 10;

/// One operation's operands in one call.
class Operands {
 public:
  Operands(const Recipe::Operation& operation, const Arguments& arguments)
      : operation_(operation), arguments_(arguments) {}

  [[nodiscard]] std::string_view name() const { return operation_.name(); }
  [[nodiscard]] std::size_t size() const { return operation_.operands.size(); }
  [[nodiscard]] bool is_none(std::size_t at) const;
  /// Undefined unless it is one of the group's tensors.
  [[nodiscard]] const at::Tensor& tensor(std::size_t at) const { return tensor_of(operation_.operands.at(at)); }
  [[nodiscard]] Tensors tensors(std::size_t at) const;
  /// The value of a number, a bool, or a tensor without dimensions.
  [[nodiscard]] std::optional<double> number(std::size_t at) const { return number_of(operation_.operands.at(at)); }
  /// Empty unless it is a list of integers.
  [[nodiscard]] c10::DimVector integers(std::size_t at) const;
  /// Empty unless it is a text.
  [[nodiscard]] std::string_view word(std::size_t at) const;
  /// An argument of type int[2], where one number stands for both.
  [[nodiscard]] std::optional<std::array<std::int64_t, 2>> pair(std::size_t at) const;

 private:
  [[nodiscard]] const at::Tensor& tensor_of(const Recipe::Operand& operand) const;
  [[nodiscard]] std::optional<double> number_of(const Recipe::Operand& operand) const;

  const Recipe::Operation& operation_;
  const Arguments& arguments_;
};

/// Whether ATen's kernel for an operation that keeps layouts gives the original's result for these images, turned.
bool suits_any_layout(const Operands& operands);

/// One call of a layer, on plain tensors of the host.
struct LayerCall {
  const Recipe& recipe;
  const Layer& layer;
  const Arguments& arguments;
  const Machine& machine;

  [[nodiscard]] const LayerRoutines& routines() const { return *machine.routines; }
  [[nodiscard]] Operands operands(std::size_t operation) const { return {recipe.operations.at(operation), arguments}; }

  /// Allocates a contiguous result, and returns the epilogue for its rows.
  [[nodiscard]] std::optional<Epilogue> into_rows(c10::IntArrayRef sizes, c10::ScalarType dtype,
                                                  at::Tensor& result) const;
  /// The same for images in one to three dimensions, whose rows are pixels. `format` is the layout of the original's
  /// result.
  [[nodiscard]] std::optional<Epilogue> into_images(c10::IntArrayRef sizes, c10::ScalarType dtype,
                                                    c10::MemoryFormat format, at::Tensor& result) const;

  /// Gives an epilogue a bias, and the batch norm that ends the head, if one does. False if they do not fit `result`.
  [[nodiscard]] bool add_bias_and_norm(const at::Tensor& bias, const at::Tensor& result, std::int64_t channel_dim,
                                       Epilogue& epilogue) const;
};

/// Whether the layers take this tensor: it is not empty, and of float32 or bfloat16.
bool suits_layers(const at::Tensor& tensor);

/// Whether a tensor is undefined, or a vector of this length and dtype.
bool is_vector_or_none(const at::Tensor& tensor, std::int64_t length, c10::ScalarType dtype);

/// 0, 1, ..., rank - 1.
c10::DimVector natural_order(std::int64_t rank);

std::optional<Tensors> run_layer(const LayerCall& call);

std::optional<Tensors> run_linear(const LayerCall& call);
std::optional<Tensors> run_convolution(const LayerCall& call);
std::optional<Tensors> run_batch_norm(const LayerCall& call);
std::optional<Tensors> run_rms_norm(const LayerCall& call);
std::optional<Tensors> run_softmax(const LayerCall& call);
std::optional<Tensors> run_batched_product(const LayerCall& call);
std::optional<Tensors> run_written_attention(const LayerCall& call);
std::optional<Tensors> run_attention(const LayerCall& call);
std::optional<Tensors> run_multi_head_attention(const LayerCall& call);
std::optional<Tensors> run_encoder_layer(const LayerCall& call);
std::optional<Tensors> run_recurrent(const LayerCall& call);
std::optional<Tensors> run_lookup(const LayerCall& call);
std::optional<Tensors> run_pooling(const LayerCall& call);
std::optional<Tensors> run_concatenation(const LayerCall& call);

}  // namespace cleave::layers
