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

/// A strategy found no placement. Whoever has another thing to try catches this, and lets all other errors pass.
class NoPlacement : public Error {
 public:
  using Error::Error;
};

template <class... Args>
[[noreturn]] void fail_to_place(fmt::format_string<Args...> format, Args&&... args) {
  throw NoPlacement(fmt::format(format, std::forward<Args>(args)...));
}

}  // namespace cleave
