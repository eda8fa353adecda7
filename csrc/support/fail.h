#pragma once

#include <cleave/error.h>
#include <fmt/format.h>

#include <utility>

namespace cleave {

/// Throws a cleave::Error. The first line says what is wrong; lines after it are indented by two spaces.
template <class... Args>
[[noreturn]] void fail(fmt::format_string<Args...> format, Args&&... args) {
  throw Error(fmt::format(format, std::forward<Args>(args)...));
}

}  // namespace cleave
