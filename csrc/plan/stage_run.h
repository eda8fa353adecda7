#pragma once

#include <string>

#include "support/ids.h"

namespace cleave {

/// When a stage ran for one request, from the start of its pipeline.
struct StageRun {
  std::string stage;
  std::size_t device = 0;  ///< An index into `Plan::devices`.
  std::int64_t request = 0;
  Seconds start = 0;
  Seconds end = 0;
};

}  // namespace cleave
