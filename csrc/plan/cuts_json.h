#pragma once

#include <cleave/plan.h>

#include "support/json.h"

namespace cleave {

Json write_cuts(const Plan::Cuts& cuts);
Plan::Cuts read_cuts(const JsonView& json);

}  // namespace cleave
