#pragma once

#include <cleave/support.h>

#include <string_view>
#include <vector>

#include "support/ids.h"

namespace cleave {

/// The bytes that an operator reads and writes, if it touches only the rows of a tensor that its indices name. Zero for
/// any other operator. A lookup of 8 rows of 256 bytes moves 8 indices and twice 2 KiB, whatever the table's size.
Bytes indexed_traffic(std::string_view op, const std::vector<TensorInfo>& inputs,
                      const std::vector<TensorInfo>& outputs);

}  // namespace cleave
