#pragma once

#include <stdexcept>

#define CLEAVE_API __attribute__((visibility("default")))

namespace cleave {

/// What every Cleave function throws. The message names the cause and the remedy.
class CLEAVE_API Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// What a pipeline's request gets if it is given up. Neither is an `Error`, which says that the pipeline has failed.
class CLEAVE_API Cancelled : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

class CLEAVE_API DeadlineExceeded : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace cleave
