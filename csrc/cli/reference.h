#pragma once

#include <torch/csrc/jit/api/module.h>

namespace cleave::cli {

/// Makes a module that was loaded on the host, and has not run yet, compute there whatever devices its code names.
void keep_on_host(const torch::jit::Module& module);

}  // namespace cleave::cli
