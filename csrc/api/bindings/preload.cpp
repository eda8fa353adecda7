// Registers the pass when the library is loaded with CLEAVE_CONFIG set, for programs that cannot be changed.

#include <cleave/pass.h>

#include <cstdlib>
#include <iostream>

#include "frontend/config.h"
#include "support/text.h"

namespace cleave {
namespace {

const PassGuard* register_from_environment() noexcept {
  const char* path = std::getenv("CLEAVE_CONFIG");
  if (path == nullptr || *path == '\0') {
    return nullptr;
  }
  bool strict = false;
  try {
    const Config config = read_config(path);
    strict = config.strict;
    return new PassGuard(register_pass(config));
  } catch (const std::exception& error) {
    std::cerr << "cleave: CLEAVE_CONFIG: " << printable(error.what())
              << (strict ? "\n" : "\n  nothing will be split\n");
  }
  if (strict) {
    std::_Exit(1);
  }
  return nullptr;
}

[[maybe_unused]] const PassGuard* const kPreloaded = register_from_environment();

}  // namespace
}  // namespace cleave
