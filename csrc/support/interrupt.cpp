#include "support/interrupt.h"

#include <unistd.h>

#include <atomic>
#include <mutex>
#include <set>

#include "support/fail.h"

namespace cleave {
namespace {

struct Requests {
  std::atomic<bool> any = false;
  std::mutex mutex;
  std::set<std::int64_t> threads;
};

Requests& requests() {
  static Requests instance;
  return instance;
}

}  // namespace

void set_interrupted(std::int64_t thread, bool interrupted) {
  Requests& all = requests();
  const std::scoped_lock lock(all.mutex);
  if (interrupted) {
    all.threads.insert(thread);
  } else {
    all.threads.erase(thread);
  }
  all.any = !all.threads.empty();
}

void check_interrupt() {
  Requests& all = requests();
  if (all.any) {
    const std::scoped_lock lock(all.mutex);
    if (all.threads.contains(::gettid())) {
      fail("interrupted");
    }
  }
}

}  // namespace cleave
