#include "swap/engine/store.h"

#include <cstring>

namespace stepkit::swap {

Store::Store(Client& client, Device device, Bytes host_budget)
    : client_(client), device_(device), host_budget_(host_budget) {}

Buffer* Store::find(Id id) {
  const auto found = buffers_.find(id);
  return found == buffers_.end() ? nullptr : &found->second;
}

Buffer& Store::add(Id id, Bytes bytes, Stream home, bool resident) {
  Buffer& buffer = buffers_.emplace(id, Buffer{id, bytes, home, home, resident}).first->second;
  alive_bytes_ += bytes;
  if (resident) {
    resident_bytes_ += bytes;
    idle_.insert(age(buffer));
  }
  return buffer;
}

Buffer& Store::add_state(Id id, Bytes bytes, Address on_host) {
  Home home;
  if (on_host) {
    home = take_home(bytes);
    // The GPU may still be at work on a home that has been used before.
    if (device_ != kCpu) client_.while_waiting([&] { cuda::synchronize_device(device_); });
    std::memcpy(home.get(), reinterpret_cast<const void*>(on_host), static_cast<size_t>(bytes));
    client_.point_at(id, home, bytes);
  }
  Buffer& buffer = add(id, bytes, stream_, !home);
  state_.insert(id);
  buffer.is_state = true;
  if (home) {
    buffer.on_host = {{0, bytes, home.get()}};
    buffer.host_home = std::move(home);
    buffer.at_home = true;
    host_bytes_ += bytes;
  }
  return buffer;
}

void Store::remove(Buffer& buffer) {
  state_.erase(buffer.id);
  drop_host_copy(buffer);
  if (buffer.resident) free(buffer);
  absent_.erase(age(buffer));
  in_use_bytes_ -= buffer.in_use ? buffer.bytes : 0;
  alive_bytes_ -= buffer.bytes;
  buffers_.erase(Id{buffer.id});
}

Bytes Store::absent_bytes() const {
  Bytes total = 0;
  for (const auto& [id, buffer] : buffers_)
    total += buffer.resident || buffer.on_host.empty() ? 0 : buffer.bytes;
  return total;
}

// A buffer may have been written in any stream, and a piece of the host's space read or written behind any.
void Store::switch_to(Stream stream) {
  streams_.insert(stream);
  if (tier_ && stream != stream_) tier_->follow(stream_);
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
    if (buffer.home != stream_) finish(*copy, buffer.home);
  } catch (const std::runtime_error&) {
  }
}

void Store::drop_host_copy(Buffer& buffer) {
  abandon(std::exchange(buffer.copy_out, nullptr), buffer);
  if (buffer.on_host.empty()) return;
  // Callers have awaited a copy in that they still want.
  if (buffer.ahead) abandon(std::exchange(buffer.copy_in, nullptr), buffer);
  if (!buffer.is_state) space_.give(buffer.on_host);
  buffer.on_host.clear();
  buffer.host_home = nullptr;
  host_bytes_ -= buffer.bytes;
}

void Store::set_ahead(Buffer& buffer, bool ahead) {
  if (std::exchange(buffer.ahead, ahead) != ahead) ahead_bytes_ += ahead ? buffer.bytes : -buffer.bytes;
}

// The allocator hands the memory out again in the order of its home stream.
void Store::free(Buffer& buffer) {
  abandon(std::exchange(buffer.copy_in, nullptr), buffer);
  if (buffer.last_stream != buffer.home) cuda::follow({device_, buffer.home}, buffer.last_stream);
  client_.free(buffer.id);
  set_ahead(buffer, false);
  idle_.erase(age(buffer));
  buffer.resident = false;
  resident_bytes_ -= buffer.bytes;
}

void Store::begin_use(Buffer& buffer, bool writes) {
  idle_.erase(age(buffer));
  if (!std::exchange(buffer.in_use, true)) in_use_bytes_ += buffer.bytes;
  buffer.being_written |= writes;
  buffer.only_read = !buffer.being_written;
  buffer.used_in_step = true;
}

void Store::await(Buffer& buffer) {
  if (buffer.copy_in && (buffer.ahead || buffer.last_stream != stream_)) {
    try {
      finish(*buffer.copy_in, stream_);
    } catch (const std::runtime_error&) {
      free(buffer);
      if (!buffer.is_state) absent_.insert(age(buffer));
      throw;
    }
  }
  if (buffer.at_home) {
    client_.point_at(buffer.id, nullptr, buffer.bytes);
    buffer.at_home = false;
  }
  if (buffer.last_stream != stream_ && buffer.last_stream != buffer.home) {
    cuda::follow({device_, buffer.home}, buffer.last_stream);
  }
  buffer.last_stream = stream_;
  // On a GPU another stream may still have to be put behind the copy.
  if (device_ == kCpu) buffer.copy_in = nullptr;
  set_ahead(buffer, false);
  if (buffer.being_written) drop_host_copy(buffer);
}

bool Store::can_arrive(Buffer& buffer) {
  const bool is_held = client_.is_held(buffer.id);
  if (buffer.resident && (is_held || client_.mark(buffer.id) != buffer.mark)) free(buffer);
  return !is_held;
}

void Store::distrust(Buffer& buffer) {
  if (buffer.resident) buffer.at_home ? free(buffer) : drop_host_copy(buffer);
}

void Store::end_use(Buffer& buffer) {
  in_use_bytes_ -= buffer.bytes;
  buffer.in_use = buffer.being_written = false;
  if (!buffer.resident) return;
  buffer.last_used = ++clock_;
  idle_.insert(age(buffer));
}

// Copies of resident buffers are a convenience, and give way.
bool Store::find_host_room(Bytes bytes) {
  for (auto it = idle_.rbegin(); it != idle_.rend() && host_bytes_ + bytes > host_budget_; ++it) {
    Buffer& other = at(it->second);
    if (!other.ahead && !other.copy_out) drop_host_copy(other);
  }
  return host_bytes_ + bytes <= host_budget_;
}

void Store::open_tier() {
  if (tier_) return;
  tier_ = client_.open_tier();
  for (const Stream stream : streams_) tier_->follow(stream);
}

Home Store::take_home(Bytes bytes) {
  open_tier();
  return homes_.take(bytes, [&](Bytes size) {
    Home mapped;
    client_.while_waiting([&] { mapped = tier_->map(size); });
    return mapped;
  });
}

bool Store::copy_out(Buffer& buffer) {
  if (buffer.is_state && !buffer.at_home) {
    const int64_t mark = client_.mark(buffer.id);
    if (std::exchange(buffer.mark, mark) != mark) drop_host_copy(buffer);
  }
  if (!buffer.on_host.empty()) return true;
  const auto [memory, bytes] = client_.locate(buffer.id);
  alive_bytes_ += bytes - buffer.bytes;
  resident_bytes_ += bytes - buffer.bytes;
  in_use_bytes_ += buffer.in_use ? bytes - buffer.bytes : 0;
  buffer.bytes = bytes;
  if (bytes == 0) return true;
  if (!find_host_room(bytes)) return false;
  open_tier();
  std::vector<Extent> extents;
  if (buffer.is_state) {
    buffer.host_home = take_home(bytes);
    extents = {{0, bytes, buffer.host_home.get()}};
  } else {
    if (const Bytes capacity = space_.capacity_for(bytes); capacity > space_.capacity())
      client_.while_waiting([&] { tier_->grow(capacity); });
    extents = space_.take(bytes);
  }
  buffer.copy_out = started_.emplace_back(tier_->copy(true, memory, extents, bytes, stream_));
  buffer.on_host = std::move(extents);
  host_bytes_ += bytes;
  return true;
}

void Store::release(Buffer& buffer) {
  if (buffer.copy_out) {
    try {
      // The program's own memory may go back to any of them, whichever it was saved in.
      finish(*buffer.copy_out, stream_);
      for (const Stream stream : streams_) {
        if (stream != stream_) finish(*buffer.copy_out, stream);
      }
    } catch (const std::runtime_error&) {
      drop_host_copy(buffer);
      throw;
    }
    buffer.copy_out = nullptr;
  }
  if (buffer.is_state && !buffer.at_home) {
    if (!buffer.host_home) return;  // the program has emptied it
    client_.point_at(buffer.id, buffer.host_home, buffer.bytes);
    buffer.at_home = true;
  }
  free(buffer);
  if (!buffer.on_host.empty() && !buffer.is_state) absent_.insert(age(buffer));
}

bool Store::fetch(Buffer& buffer, bool optional) {
  if (buffer.is_state) buffer.mark = client_.mark(buffer.id);
  if (!client_.allocate(buffer.id, buffer.bytes, optional)) return false;
  if (!buffer.on_host.empty()) {
    try {
      const Address memory = client_.locate(buffer.id).first;
      buffer.copy_in =
          started_.emplace_back(tier_->copy(false, memory, buffer.on_host, buffer.bytes, stream_));
    } catch (...) {
      client_.free(buffer.id);
      throw;
    }
    absent_.erase(age(buffer));
    set_ahead(buffer, true);
  }
  buffer.home = buffer.last_stream = stream_;
  buffer.resident = true;
  resident_bytes_ += buffer.bytes;
  if (!buffer.in_use) idle_.insert(age(buffer));
  return true;
}

bool Store::trim_heap(Bytes budget) {
  const Bytes tolerance = std::max<Bytes>(std::min(host_capacity() / 16, budget / 2), 4 << 20);
  return device_ == kCpu && tier_ && heap_.trim_if_grown(tolerance);
}

Bytes Store::close() {
  for (auto& [id, buffer] : buffers_) {
    if (!buffer.resident && !buffer.on_host.empty() && !buffer.is_state) fetch(buffer, false);
  }
  // Filling the device with part of a model would leave no room to do anything with it.
  const std::optional<Usage> usage = client_.usage();
  const bool has_room = !usage || usage->current + absent_bytes() <= usage->capacity;
  Bytes left_at_home = 0;
  for (auto& [id, buffer] : buffers_) {
    // Views that the program keeps stay behind, with the home.
    if (buffer.at_home) distrust(buffer);
    if (buffer.at_home && !(has_room && fetch(buffer, true))) left_at_home += buffer.bytes;
    if (buffer.ahead) await(buffer);
    drop_host_copy(buffer);
  }
  client_.while_waiting([&] { tier_.reset(); });
  space_ = {};
  homes_ = {};
  started_.clear();
  return left_at_home;
}

}  // namespace stepkit::swap
