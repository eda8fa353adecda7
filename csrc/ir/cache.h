#pragma once

#include <map>

#include "ir/program.h"

namespace cleave {

/// Fills `program.cache` from a config's `cache`, with those of its names that are arguments in `schema`. The result is
/// then made by a `prim::TupleConstruct`, whose inputs are its fields.
Program with_cache(Program program, const c10::FunctionSchema& schema,
                   const std::map<std::string, std::int64_t>& cache);

}  // namespace cleave
