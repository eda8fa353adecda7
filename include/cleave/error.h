#pragma once

#include <stdexcept>

#define CLEAVE_API __attribute__((visibility("default")))

namespace cleave {

/// What every Cleave function throws. The message names the cause and the remedy.
class CLEAVE_API Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace cleave
