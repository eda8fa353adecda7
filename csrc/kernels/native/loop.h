#pragma once

#include "kernels/code.h"
#include "support/immovable.h"

namespace cleave::native {

/// A chain of cheap operators as machine code for AVX2, which gives the interpreter's results. The interpreter takes
/// longer to go from one such operator to the next than to compute it, and keeps its temporaries in memory.
class Loop : Immovable {
 public:
  static constexpr std::int64_t kBlock = 16;

  /// Null if the code has a function such as `exp`, computes in doubles, stores bools, or has too many slots for the
  /// registers. Also null on other processors than x86-64, and where the system lets no new code run.
  static std::shared_ptr<const Loop> of(const Code& code);

  Loop(void* pages, std::size_t size) : pages_(pages), size_(size) {}
  ~Loop();

  /// Runs over `count` elements, a positive multiple of kBlock.
  void run(const SlotAddress* slots, std::int64_t count) const;

 private:
  void* pages_;
  std::size_t size_;
};

}  // namespace cleave::native
