#pragma once

#include "views/explain.h"

namespace cleave {

/// The figures of two plans side by side, and the modules that are on other devices in the second. Edits to `modules`
/// count even before they are revised.
Report diff(const Plan& before, const Plan& after);

}  // namespace cleave
