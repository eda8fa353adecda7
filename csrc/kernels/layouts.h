#pragma once

#include <ATen/core/Tensor.h>

/// Convolutions are quickest on images whose channels are adjacent in memory: channels last. Between two groups, an
/// image that the original has contiguous may so be channels-last. Such a tensor is *turned*, and carries a mark.
///
///   conv, relu -> turned -> max_pool2d -> turned -> conv, relu -> contiguous -> view
///
/// Only a group whose recipe ends in `pass` returns one, and only groups read it. So every other operator, and the
/// caller, sees the original's strides, whichever layout the input has.
namespace cleave {

bool is_turned(const at::Tensor& tensor);

/// Marks a new result as turned, or removes the mark that it had as an input.
void set_turned(const at::Tensor& tensor, bool turned);

/// The layout that ATen would see in the original's tensor.
c10::MemoryFormat original_format(const at::Tensor& tensor);

/// Whether a tensor's dimensions lie in memory in this order, outermost first, once it is broadcast to `order.size()`
/// dimensions. If that holds for all operands, an elementwise operator's result has that order too.
bool follows_order(const at::Tensor& tensor, c10::IntArrayRef order);

/// Makes a result contiguous, or with `may_turn` leaves it as it is and marks it.
void turn_or_restore(at::Tensor& result, bool may_turn);

}  // namespace cleave
