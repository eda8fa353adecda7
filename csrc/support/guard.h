#pragma once

#include <exception>
#include <string_view>

#include "support/fail.h"
#include "support/text.h"

namespace cleave {

/// Runs `work`, and turns whatever LibTorch throws into a short cleave::Error. `task` completes "cannot ...".
template <class Work>
auto guarded(std::string_view task, const Work& work) {
  try {
    return work();
  } catch (const Error&) {
    throw;
  } catch (const std::exception& error) {
    fail("cannot {}: {}", task, root_cause(error.what()));
  }
}

}  // namespace cleave
