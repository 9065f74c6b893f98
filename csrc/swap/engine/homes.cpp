#include "swap/engine/homes.h"

#include <utility>

namespace stepkit::swap {

Home Homes::take(Bytes bytes) {
  std::optional<Bytes> offset;
  {
    const std::lock_guard lock(dropped_->mutex);
    if (const auto same = dropped_->offsets.extract(bytes)) offset = same.mapped();
  }
  if (!offset && !(offset = holes_.take(bytes))) return nullptr;
  const auto& [start, chunk] = *--chunks_.upper_bound(*offset);
  return {chunk.memory.get() + (*offset - start),
          [kept = chunk.memory, bytes, at = *offset, owner = std::weak_ptr(dropped_)](char*) {
            if (const std::shared_ptr<Dropped> dropped = owner.lock()) {
              const std::lock_guard lock(dropped->mutex);
              dropped->offsets.emplace(bytes, at);
            }
          }};
}

void Homes::add_chunk(Home memory, Bytes bytes) {
  const auto last = chunks_.rbegin();
  const Bytes start = chunks_.empty() ? 0 : last->first + last->second.bytes + kAlignment;
  chunks_[start] = {std::move(memory), bytes};
  holes_.add(start, bytes);
  capacity_ += bytes;
}

void Homes::trim() {
  std::unique_lock lock(dropped_->mutex);
  const std::multimap<Bytes, Bytes> offsets = std::exchange(dropped_->offsets, {});
  lock.unlock();
  for (const auto& [bytes, offset] : offsets) {
    holes_.add(offset, bytes);
    const auto chunk = --chunks_.upper_bound(offset);
    if (holes_.ending_at(chunk->first + chunk->second.bytes) != chunk->first) continue;
    capacity_ -= holes_.remove(chunk->first);
    chunks_.erase(chunk);
  }
}

}  // namespace stepkit::swap
