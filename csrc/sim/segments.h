#pragma once

#include <c10/core/Allocator.h>

#include <list>
#include <map>
#include <set>
#include <tuple>

#include "sim/streams.h"

namespace cleave::sim {

/// One device's memory in CUDA mode, handed out by the rules of PyTorch's caching allocator. Not thread-safe.
///
/// Memory comes from the device in segments, each of which belongs to one stream and is cut into blocks. A freed block
/// serves that stream's next request at once, as the stream's work runs in order. If another stream has used it, it
/// waits until that one has caught up. Only a segment that is wholly free can go back to the device.
class Segments {
 public:
  struct Block;

  explicit Segments(c10::DeviceIndex device) : device_(device) {}

  /// Null, if the segments would have to take more than `cap`. `release_unused` may then make room.
  Block* allocate(std::int64_t bytes, Queue& queue, std::int64_t cap);
  void free(Block* block);

  /// Waits for the device's work, and gives back the segments that are wholly free.
  void release_unused();

  [[nodiscard]] std::int64_t reserved_bytes() const { return reserved_; }

  struct Block {
    char* data = nullptr;
    std::int64_t bytes = 0;
    Queue* queue = nullptr;
    bool is_small = false;  ///< Small blocks have segments of their own.
    std::int64_t segment = 0;
    bool is_free = false;
    std::set<Queue*> other_users{};
    std::vector<Marker> last_uses{};  ///< Once it is freed: the points that the other users must pass.
  };

 private:
  /// Sorts free blocks so that the first that is large enough is the best fit. Addresses would differ between runs.
  using Key = std::tuple<Queue*, bool, std::int64_t, std::int64_t, char*>;

  static Key key_of(const Block& block) {
    return {block.queue, block.is_small, block.bytes, block.segment, block.data};
  }
  void collect_pending();
  void make_free(Block* block);

  c10::DeviceIndex device_;
  std::map<std::int64_t, c10::DataPtr> segments_;  ///< By number.
  std::int64_t segments_made_ = 0;
  std::map<char*, Block> blocks_;  ///< By address, so that neighbours are found.
  std::set<Key> free_;
  std::list<Block*> pending_;
  std::int64_t reserved_ = 0;
};

}  // namespace cleave::sim
