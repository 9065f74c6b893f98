// Host memory that the program can compute on, for state, which must stay usable while it is off the device.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <utility>

#include "budget/trace.h"
#include "memory/free_list.h"

namespace stepkit::budget {

// Contiguous host memory. A block may outlive its HostBlocks and its tier, and any thread may drop it.
using HostBlock = std::shared_ptr<char>;

// Cuts blocks from chunks of memory. Getting a chunk is slow, and the same sizes come back every step, so a
// dropped block is kept for the next request of the same size.
class HostBlocks {
 public:
  // Every block's start and size are multiples of this.
  static constexpr Bytes kAlignment = 512;

  // Null if no chunk has room.
  HostBlock take(Bytes bytes) {
    std::optional<Bytes> offset;
    {
      const std::lock_guard lock(dropped_->mutex);
      if (const auto same = dropped_->offsets.extract(bytes)) offset = same.mapped();
    }
    if (!offset && !(offset = free_.take(bytes))) return nullptr;
    const auto& [start, chunk] = *--chunks_.upper_bound(*offset);
    return {chunk.memory.get() + (*offset - start),
            [kept = chunk.memory, bytes, at = *offset, owner = std::weak_ptr(dropped_)](char*) {
              if (const std::shared_ptr<Dropped> dropped = owner.lock()) {
                const std::lock_guard lock(dropped->mutex);
                dropped->offsets.emplace(bytes, at);
              }
            }};
  }

  void add_chunk(HostBlock memory, Bytes bytes) {
    const auto last = chunks_.rbegin();
    const Bytes start = chunks_.empty() ? 0 : last->first + last->second.bytes + kAlignment;
    chunks_[start] = {std::move(memory), bytes};
    free_.add(start, bytes);
    capacity_ += bytes;
  }

  // Makes dropped blocks available to every size, and gives up the chunks that nothing uses.
  void trim() {
    std::unique_lock lock(dropped_->mutex);
    const std::multimap<Bytes, Bytes> offsets = std::exchange(dropped_->offsets, {});
    lock.unlock();
    for (const auto& [bytes, offset] : offsets) {
      free_.add(offset, bytes);
      const auto chunk = --chunks_.upper_bound(offset);
      if (free_.ending_at(chunk->first + chunk->second.bytes) != chunk->first) continue;
      capacity_ -= free_.remove(chunk->first);
      chunks_.erase(chunk);
    }
  }

  Bytes capacity() const { return capacity_; }

 private:
  struct Chunk {
    HostBlock memory;
    Bytes bytes;
  };
  struct Dropped {
    std::mutex mutex;
    std::multimap<Bytes, Bytes> offsets;  // by size
  };

  std::shared_ptr<Dropped> dropped_ = std::make_shared<Dropped>();
  // The chunks lie in one range of offsets, with gaps between them so that no hole spans two.
  std::map<Bytes, Chunk> chunks_;
  FreeList free_;
  Bytes capacity_ = 0;
};

}  // namespace stepkit::budget
