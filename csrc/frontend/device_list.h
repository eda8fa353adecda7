#pragma once

#include <cleave/config.h>

namespace cleave {

/// The config with its devices spelled out: `auto` as those of this machine, `max_memory` as their limits, and the
/// numbers in `device_map` as their names.
Config with_devices_listed(Config config);

/// The config, with what each device of this process reports as its memory where none is given.
Config with_memory_reported(Config config);

}  // namespace cleave
