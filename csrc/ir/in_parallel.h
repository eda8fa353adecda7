#pragma once

#include <c10/util/FunctionRef.h>

#include <cstdint>

namespace cleave {

/// Calls `work` on ranges that cover `count` items, on ATen's threads if there are more than `grain`.
void in_parallel(std::int64_t count, std::int64_t grain, c10::function_ref<void(std::int64_t, std::int64_t)> work);

}  // namespace cleave
