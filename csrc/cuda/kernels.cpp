#include "cuda/kernels.h"

#include <algorithm>
#include <string_view>
#include <unordered_set>

namespace cleave::cuda {
namespace {

using c10::DispatchKey;
using Names = std::unordered_set<std::string_view>;

constexpr std::string_view kAten = "aten::";

bool has_any(const c10::OperatorHandle& op, std::initializer_list<DispatchKey> keys) {
  return std::ranges::any_of(keys, [&](DispatchKey key) { return op.hasKernelForDispatchKey(key); });
}

bool is_composite(const c10::OperatorHandle& op) {
  return has_any(op, {DispatchKey::CompositeImplicitAutograd, DispatchKey::CompositeExplicitAutograd,
                      DispatchKey::CompositeExplicitAutogradNonFunctional});
}

bool torch_has_cuda() {
  static const bool kHas =
      c10::Dispatcher::singleton().findSchemaOrThrow("aten::add", "Tensor").hasKernelForDispatchKey(DispatchKey::CUDA);
  return kHas;
}

/// ATen's operators with a kernel for the host and none for CUDA. test/python/test_cuda.py checks the list against
/// PyTorch's own table of kernels.
bool is_for_the_host(std::string_view name) {
  // clang-format off
  static const Names kNames{
      "_add_relu", "_add_relu_", "histogram", "_histogramdd_bin_edges", "_histogramdd_from_bin_cts",
      "_histogramdd_from_bin_tensors", "_upsample_lanczos2d_aa", "slow_conv3d_forward", "_spdiags", "from_file",
      "_dyn_quant_pack_4bit_weight", "_dyn_quant_matmul_4bit", "_functional_assert_async", "_make_dep_token"};
  // clang-format on
  return kNames.contains(name) || name.ends_with("_for_cpu") || name.starts_with("mkldnn_") ||
         name.starts_with("fbgemm_");
}

/// Whether the host has a kernel for this dtype, and CUDA has none. PyTorch's OpInfo database lists these.
bool lacks_dtype(std::string_view name, c10::ScalarType dtype) {
  // clang-format off
  static const Names kNoIntegers{
      "mm", "bmm", "addmm", "addmm_", "baddbmm", "baddbmm_", "addbmm", "addbmm_", "addmv", "addmv_", "dot", "vdot",
      "convolution", "_convolution", "avg_pool2d", "avg_pool3d", "max_pool2d_with_indices", "max_pool3d_with_indices",
      "upsample_bilinear2d", "upsample_bicubic2d", "_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"};
  // clang-format on
  static const Names kNoHalves{"igamma", "igamma_", "igammac", "igammac_", "angle", "histc"};
  if (c10::isIntegralType(dtype, /*includeBool=*/true)) {
    return kNoIntegers.contains(name) || (dtype == c10::kBool && name.starts_with("scatter_reduce"));
  }
  return (dtype == c10::kHalf || dtype == c10::kBFloat16) && kNoHalves.contains(name);
}

}  // namespace

bool has_kernel(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments) {
  const std::string_view name = op.operator_name().name;
  const bool is_registered = is_composite(op) || op.hasKernelForDispatchKey(DispatchKey::CUDA);
  if (!name.starts_with(kAten)) {
    // A library that was built without CUDA has left its kernels out. torchvision is known to have them all.
    return is_registered || (!torch_has_cuda() && name.starts_with("torchvision::"));
  }
  const std::string_view own = name.substr(kAten.size());
  if (is_for_the_host(own) || (torch_has_cuda() && !is_registered && op.hasKernelForDispatchKey(DispatchKey::CPU))) {
    return false;
  }
  const bool has_dtype = !arguments.empty() && arguments[0].isTensor() && arguments[0].toTensor().defined();
  return !has_dtype || !lacks_dtype(own, arguments[0].toTensor().scalar_type());
}

bool is_only_for_cuda(const c10::OperatorHandle& op) {
  if (is_composite(op) ||
      has_any(op, {DispatchKey::CPU, DispatchKey::PrivateUse1, DispatchKey::SparseCPU, DispatchKey::SparseCsrCPU,
                   DispatchKey::QuantizedCPU, DispatchKey::MkldnnCPU, DispatchKey::NestedTensorCPU})) {
    return false;
  }
  return op.operator_name().name.starts_with(kAten) || op.hasKernelForDispatchKey(DispatchKey::CUDA);
}

bool has_only_a_generic_kernel(const c10::OperatorHandle& op) {
  return !op.operator_name().name.starts_with(kAten) && is_composite(op) &&
         !op.hasKernelForDispatchKey(DispatchKey::CUDA);
}

}  // namespace cleave::cuda
