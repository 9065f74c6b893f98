#include "budget/engine/store.h"

#include <algorithm>
#include <cstring>

#include "budget/engine/margins.h"
#include "memory/allocator.h"

namespace stepkit::budget {

Store::Store(Client& client, Device device, Bytes host_budget)
    : client_(client), device_(device), host_(client, device, host_budget) {}

Buffer* Store::find(Id id) {
  const auto found = buffers_.find(id);
  return found == buffers_.end() ? nullptr : &found->second;
}

void Store::count_resident(const Buffer& buffer, Bytes change) {
  resident_bytes_ += change;
  if (buffer.is_state) resident_state_bytes_ += change;
  if (buffer.kind != kOther) resident_by_kind_[buffer.kind] += change;
}

Buffer& Store::add(Id id, Bytes bytes, Kind kind, Stream alloc_stream, bool resident) {
  Buffer& buffer =
      buffers_.emplace(id, Buffer{id, bytes, kind, alloc_stream, resident, {alloc_stream}}).first->second;
  ids_.insert(id);
  alive_bytes_ += bytes;
  if (resident) {
    count_resident(buffer, bytes);
    idle_.insert(age(buffer), buffer.bytes);
  }
  return buffer;
}

bool Store::add_state(Id id, Bytes bytes, Kind kind, Bytes misalignment, Address on_host) {
  Buffer& buffer = add(id, bytes, kind, stream_, !on_host);
  state_.insert(id);
  state_bytes_ += bytes;
  buffer.is_state = true;
  if (!on_host) resident_state_bytes_ += bytes;
  buffer.misalignment = misalignment;
  if (!on_host) return true;
  if (!take_host_copy(buffer)) return false;
  // The GPU may still be at work on a block that has been used before.
  if (device_ != kCpu) client_.while_waiting([&] { cuda::synchronize_device(device_); });
  const HostBlock& block = buffer.state_copy.block;
  return client_.repoint(id, block, bytes, [&](bool) {
    std::memcpy(block.get(), reinterpret_cast<const void*>(on_host), static_cast<size_t>(bytes));
  });
}

void Store::leave_idle(const Buffer& buffer) {
  idle_.erase(age(buffer));
  spare_copies_.erase(age(buffer));
}

void Store::remove(Buffer& buffer) {
  ids_.erase(buffer.id);
  if (state_.erase(buffer.id)) state_bytes_ -= buffer.bytes;
  drop_host_copy(buffer);
  if (buffer.resident) free(buffer);
  absent_.erase(age(buffer));
  in_use_bytes_ -= buffer.in_use ? buffer.bytes : 0;
  alive_bytes_ -= buffer.bytes;
  replay_input_bytes_ -= buffer.is_only_for_replay ? buffer.bytes : 0;
  buffers_.erase(Id{buffer.id});
}

Bytes Store::absent_bytes() const {
  Bytes total = 0;
  for (const auto& [id, buffer] : buffers_)
    total += buffer.resident || !buffer.has_host_copy() ? 0 : buffer.bytes;
  return total;
}

bool Store::is_at_rest() const {
  return streams_.size() == 1 && std::all_of(buffers_.begin(), buffers_.end(), [](const auto& each) {
           const Buffer& buffer = each.second;
           return buffer.resident && !buffer.prefetched && (buffer.is_state || !buffer.has_host_copy());
         });
}

// Work in the old stream may still use a host copy, so later copies wait for that stream too.
void Store::use_current_stream() {
  const Stream stream = client_.stream();
  if (stream == stream_ && !streams_.empty()) return;
  if (!streams_.empty()) host_.order_after(stream_);
  streams_.insert(stream);
  stream_ = stream;
}

void Store::finish(Copy& copy, Stream stream) {
  waited_ = true;
  if (device_ != kCpu || copy.done()) return copy.finish(stream);
  client_.while_waiting([&] { copy.finish(stream); });
}

// For a copy whose result is no longer wanted, but which must not go on touching the buffer's memory.
void Store::abandon(const std::shared_ptr<Copy>& copy, const Buffer& buffer) {
  if (!copy) return;
  copy->cancel();
  try {
    finish(*copy, stream_);
    if (buffer.alloc_stream != stream_) finish(*copy, buffer.alloc_stream);
  } catch (const std::runtime_error&) {
  }
}

void Store::drop_host_copy(Buffer& buffer) {
  abandon(std::exchange(buffer.copy_out, nullptr), buffer);
  if (!buffer.has_host_copy()) return;
  // A fetch that is still wanted has been awaited by now, so one that is still a prefetch can be dropped.
  if (buffer.prefetched) abandon(std::exchange(buffer.copy_in, nullptr), buffer);
  spare_copies_.erase(age(buffer));
  host_.give_back(std::exchange(buffer.extents, {}));
  buffer.state_copy = {};
}

void Store::set_prefetched(Buffer& buffer, bool prefetched) {
  if (std::exchange(buffer.prefetched, prefetched) != prefetched)
    prefetched_bytes_ += prefetched ? buffer.bytes : -buffer.bytes;
}

// The allocator hands the memory out again in the order of the stream that allocated it.
void Store::free(Buffer& buffer) {
  abandon(std::exchange(buffer.copy_in, nullptr), buffer);
  for (const Stream stream : std::exchange(buffer.streams, {})) {
    if (stream != buffer.alloc_stream) cuda::order_after({device_, buffer.alloc_stream}, stream);
  }
  client_.free(buffer.id);
  set_prefetched(buffer, false);
  leave_idle(buffer);
  buffer.resident = buffer.refilled = buffer.is_staged = false;
  count_resident(buffer, -buffer.bytes);
}

void Store::begin_use(Buffer& buffer, bool writes) {
  leave_idle(buffer);
  if (!std::exchange(buffer.in_use, true)) in_use_bytes_ += buffer.bytes;
  buffer.being_written |= writes;
  buffer.used_in_step = true;
}

void Store::await(Buffer& buffer) {
  if (buffer.is_staged && !move_state(buffer, false)) return free(buffer);
  buffer.is_staged = false;
  const bool is_new_stream = !std::count(buffer.streams.begin(), buffer.streams.end(), stream_);
  if (buffer.copy_in && is_new_stream) {
    try {
      finish(*buffer.copy_in, stream_);
    } catch (const std::runtime_error&) {
      if (!buffer.is_state) free(buffer), absent_.insert(age(buffer));
      throw;
    }
  }
  if (is_new_stream && buffer.refilled) cuda::order_after(queue(), buffer.alloc_stream);
  if (is_new_stream) buffer.streams.push_back(stream_);
  // A GPU keeps the copy, since a later use in another stream has to wait for it too.
  if (device_ == kCpu) buffer.copy_in = nullptr;
  set_prefetched(buffer, false);
  if (buffer.being_written) drop_host_copy(buffer);
}

void Store::end_use(Buffer& buffer) {
  in_use_bytes_ -= buffer.bytes;
  buffer.in_use = buffer.being_written = false;
  if (!buffer.resident) return;
  buffer.last_used = ++clock_;
  idle_.insert(age(buffer), buffer.bytes);
  if (buffer.has_host_copy()) spare_copies_.insert(age(buffer));
}

// If the host is full, the host copies of resident buffers are dropped, the most recently used first.
bool Store::take_host_copy(Buffer& buffer) {
  const auto take = [&] {
    if (buffer.is_state) {
      buffer.state_copy.block = host_.take_block(buffer.bytes, buffer.misalignment);
    } else {
      buffer.extents = host_.take_extents(buffer.bytes);
    }
    return buffer.has_host_copy();
  };
  if (take()) return true;
  while (!spare_copies_.empty()) {
    Buffer& other = at(spare_copies_.extract(--spare_copies_.end()).value().second);
    if (other.prefetched || other.copy_out) continue;
    drop_host_copy(other);
    if (take()) return true;
  }
  host_.trim();
  return take();
}

// Another thread's write would be lost, so then a later op tries again.
void Store::remap_after_fork() {
  Tier* const tier = host_.tier();
  if (tier && tier->must_remap() && !client_.may_others_write_state()) tier->remap();
}

// On the CPU the tier may make the whole copy at once.
std::shared_ptr<Copy> Store::start_copy(const Buffer& buffer, bool outward, Address memory) {
  std::shared_ptr<Copy> copy;
  const auto start = [&] {
    copy = host_.tier()->copy(outward, memory, buffer.extents, buffer.bytes, stream_);
  };
  device_ == kCpu ? client_.while_waiting(start) : start();
  waited_ |= device_ == kCpu && copy->done();
  return started_.emplace_back(std::move(copy));
}

bool Store::copy_out(Buffer& buffer) {
  if (buffer.is_state || buffer.has_host_copy()) return true;
  const auto [memory, bytes] = client_.locate(buffer.id);
  alive_bytes_ += bytes - buffer.bytes;
  count_resident(buffer, bytes - buffer.bytes);
  in_use_bytes_ += buffer.in_use ? bytes - buffer.bytes : 0;
  buffer.bytes = bytes;
  if (bytes == 0) return true;
  if (!take_host_copy(buffer)) return false;
  try {
    // A thread may have queued its work long after the call that gave it the buffer.
    for (const Stream stream : buffer.streams) {
      if (stream != stream_) host_.order_after(stream);
    }
    buffer.copy_out = start_copy(buffer, true, memory);
  } catch (...) {
    drop_host_copy(buffer);
    throw;
  }
  ++buffer.copies_out;
  moves_.push_back({Move::kCopyOut, buffer.id});
  return true;
}

// Memory that the program allocated may be reused in any stream, and state may be used in any.
void Store::finish_in_all_streams(Copy& copy) {
  for (const Stream stream : streams_) finish(copy, stream);
}

// The program may have used state in any stream.
void Store::order_after_other_streams() {
  for (const Stream other : streams_) {
    if (other != stream_) host_.order_after(other), cuda::order_after(queue(), other);
  }
}

// Returns false, and changes nothing, if the state is held.
bool Store::move_state(Buffer& buffer, bool outward) {
  const Address memory = client_.locate(buffer.id).first;
  StateCopy& on_host = buffer.state_copy;
  return client_.repoint(
      buffer.id, outward ? on_host.block : nullptr, buffer.bytes, [&](bool may_have_changed) {
        if (buffer.is_staged && !may_have_changed) return finish_in_all_streams(*buffer.copy_in);
        order_after_other_streams();
        Tier& tier = *host_.tier();
        const std::shared_ptr<Copy> copy = outward ? tier.write_back(on_host, memory, buffer.bytes, stream_)
                                                   : tier.fetch_state(on_host, memory, buffer.bytes, stream_);
        finish_in_all_streams(*copy);
        if (!outward) buffer.copy_in = copy;
        if (copy->bytes > 0) started_.push_back(copy);
      });
}

bool Store::can_stage(const Buffer& buffer) {
  return device_ != kCpu && !client_.is_held(buffer.id, true) && !client_.may_have_changed(buffer.id);
}

bool Store::stage(Buffer& buffer) {
  if (!client_.allocate(buffer.id, buffer.bytes, true)) return false;
  try {
    order_after_other_streams();
    const Address memory = client_.locate(buffer.id).first;
    buffer.copy_in = host_.tier()->fetch_state(buffer.state_copy, memory, buffer.bytes, stream_);
  } catch (...) {
    client_.free(buffer.id);
    throw;
  }
  started_.push_back(buffer.copy_in);
  buffer.is_staged = true;
  set_prefetched(buffer, true);
  note_fetched(buffer, Move::kStage);
  return true;
}

void Store::evict(Buffer& buffer) {
  if (buffer.is_staged) return moves_.push_back({Move::kEvict, buffer.id}), free(buffer);
  if (buffer.is_state ? !buffer.has_host_copy() && !take_host_copy(buffer) : !copy_out(buffer)) return;
  try {
    if (buffer.is_state && !move_state(buffer, true)) return drop_host_copy(buffer);
    if (buffer.copy_out) finish_in_all_streams(*buffer.copy_out);
  } catch (...) {
    drop_host_copy(buffer);
    throw;
  }
  buffer.copy_out = nullptr;
  moves_.push_back({Move::kEvict, buffer.id});
  free(buffer);
  if (buffer.has_host_copy() && !buffer.is_state) absent_.insert(age(buffer));
  if (buffer.is_state && device_ != kCpu) client_.watch_frozen(buffer.id);
}

bool Store::fetch(Buffer& buffer, bool optional) {
  if (!client_.allocate(buffer.id, buffer.bytes, optional)) return false;
  try {
    if (buffer.is_state && !move_state(buffer, false)) return client_.free(buffer.id), true;
    if (!buffer.extents.empty()) {
      const Address memory = client_.locate(buffer.id).first;
      buffer.copy_in = start_copy(buffer, false, memory);
      absent_.erase(age(buffer));
      set_prefetched(buffer, true);
    }
  } catch (...) {
    client_.free(buffer.id);
    throw;
  }
  note_fetched(buffer, Move::kFetch);
  return true;
}

void Store::note_fetched(Buffer& buffer, Move::Kind kind) {
  moves_.push_back({kind, buffer.id});
  buffer.alloc_stream = stream_;
  buffer.streams.clear();
  buffer.resident = true;
  count_resident(buffer, buffer.bytes);
  if (!buffer.in_use) idle_.insert(age(buffer), buffer.bytes);
}

bool Store::discard(Buffer& buffer) {
  if (buffer.prefetched) return false;
  // The front end reads the contents once more.
  for (const Stream stream : buffer.streams) {
    if (stream != stream_) cuda::order_after(queue(), stream);
  }
  if (!std::count(buffer.streams.begin(), buffer.streams.end(), stream_)) buffer.streams.push_back(stream_);
  if (!client_.prepare_discard(buffer.id)) return false;
  drop_host_copy(buffer);
  free(buffer);
  moves_.push_back({Move::kDiscard, buffer.id});
  return buffer.discarded = true;
}

void Store::refill(Buffer& buffer) {
  buffer.discarded = false;
  buffer.resident = buffer.refilled = true;
  buffer.streams = {buffer.alloc_stream = stream_};
  buffer.last_used = ++clock_;
  count_resident(buffer, buffer.bytes);
  idle_.insert(age(buffer), buffer.bytes);
}

void Store::add_replay_input(Id id, Bytes bytes, Stream alloc_stream) {
  Buffer& buffer = add(id, bytes, kSaved, alloc_stream, true);
  buffer.is_only_for_replay = true;
  replay_input_bytes_ += bytes;
  begin_use(buffer, true);
  end_use(buffer);
}

bool Store::trim_heap(Bytes budget) {
  if (device_ != kCpu || !host_.tier()) return false;
  return heap_.trim_if_grown(heap_tolerance_of(budget, host_.capacity(), !memory::Allocator::if_started()));
}

Bytes Store::close() {
  for (auto& [id, buffer] : buffers_) {
    if (!buffer.resident && buffer.has_host_copy() && !buffer.is_state) fetch(buffer, false);
  }
  // Filling the device with part of a model would leave no room to do anything with it.
  const std::optional<Usage> usage = client_.usage();
  const bool has_room = !usage || usage->current + absent_bytes() <= usage->capacity;
  Bytes left_on_host = 0;
  for (auto& [id, buffer] : buffers_) {
    if (buffer.is_state && !buffer.resident && has_room && !client_.is_held(id, true)) fetch(buffer, true);
    if (buffer.is_state && !buffer.resident) left_on_host += buffer.bytes;
    if (buffer.prefetched) await(buffer);
    drop_host_copy(buffer);
  }
  host_.close();
  started_.clear();
  return left_on_host;
}

}  // namespace stepkit::budget
