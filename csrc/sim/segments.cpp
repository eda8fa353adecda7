#include "sim/segments.h"

#include <c10/core/CPUAllocator.h>

#include <algorithm>

#include "graph/cuda_memory.h"

namespace cleave::sim {

Segments::Block* Segments::allocate(std::int64_t bytes, Queue& queue, std::int64_t cap) {
  collect_pending();
  bytes = (bytes + cuda::kGranule - 1) / cuda::kGranule * cuda::kGranule;
  const bool is_small = bytes <= cuda::kMebibyte;
  Block* block = nullptr;
  const auto best = free_.lower_bound({&queue, is_small, bytes, 0, nullptr});
  if (best != free_.end() && std::get<Queue*>(*best) == &queue && std::get<bool>(*best) == is_small) {
    block = &blocks_.at(std::get<char*>(*best));
    free_.erase(best);
  } else {
    const std::int64_t size = cuda::segment_for(bytes);
    if (reserved_ + size > cap) {
      return nullptr;
    }
    char* const data = static_cast<char*>((segments_[++segments_made_] = c10::GetCPUAllocator()->allocate(size)).get());
    block = &(blocks_[data] = {data, size, &queue, is_small, segments_made_});
    reserved_ += size;
  }
  // A large block keeps a remainder that only a small one could use.
  if (const std::int64_t rest = block->bytes - bytes; is_small ? rest > 0 : rest > cuda::kMebibyte) {
    block->bytes = bytes;
    const Block& remainder =
        blocks_[block->data + bytes] = {block->data + bytes, rest, &queue, is_small, block->segment, true};
    free_.insert(key_of(remainder));
  }
  block->is_free = false;
  return block;
}

void Segments::free(Block* block) {
  for (Queue* user : std::exchange(block->other_users, {})) {
    block->last_uses.push_back(user->mark());
  }
  if (block->last_uses.empty()) {
    make_free(block);
  } else {
    pending_.push_back(block);
  }
}

void Segments::collect_pending() {
  pending_.remove_if([&](Block* block) {
    if (!std::ranges::all_of(block->last_uses, &Marker::is_passed)) {
      return false;
    }
    block->last_uses.clear();
    make_free(block);
    return true;
  });
}

void Segments::make_free(Block* block) {
  auto own = blocks_.find(block->data);
  const auto can_join = [&](auto other) { return other->second.is_free && other->second.segment == block->segment; };
  if (const auto next = std::next(own); next != blocks_.end() && can_join(next)) {
    free_.erase(key_of(next->second));
    own->second.bytes += next->second.bytes;
    blocks_.erase(next);
  }
  if (own != blocks_.begin() && can_join(std::prev(own))) {
    const auto previous = std::prev(own);
    free_.erase(key_of(previous->second));
    previous->second.bytes += own->second.bytes;
    blocks_.erase(own);
    own = previous;
  }
  own->second.is_free = true;
  free_.insert(key_of(own->second));
}

void Segments::release_unused() {
  wait_for_device(device_);
  collect_pending();
  std::erase_if(free_, [&](const Key& key) {
    const auto block = blocks_.find(std::get<char*>(key));
    const std::int64_t segment = block->second.segment;
    const bool is_last = std::next(block) == blocks_.end() || std::next(block)->second.segment != segment;
    if (!is_last || block->first != segments_.at(segment).get()) {
      return false;
    }
    reserved_ -= block->second.bytes;
    blocks_.erase(block);
    segments_.erase(segment);
    return true;
  });
}

}  // namespace cleave::sim
