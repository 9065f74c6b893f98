// What the engine asks of a front end, which owns the device memory.
#pragma once

#include <functional>
#include <optional>

#include "swap/engine/tier.h"

namespace stepkit::swap {

using Id = int64_t;

// An allocator's count of all the device's memory.
struct Usage {
  Bytes current;
  Bytes ever_allocated;
  Bytes peak;
  Bytes capacity;  // the most that it would hand out
};

// `free` must not throw; the others may.
class Client {
 public:
  virtual ~Client() = default;

  virtual std::unique_ptr<Tier> open_tier() = 0;
  // On the current stream. Out of memory, it returns false if `optional`, and otherwise throws.
  virtual bool allocate(Id buffer, Bytes bytes, bool optional) = 0;
  virtual void free(Id buffer) = 0;
  // The program can move or resize memory while it holds it, so this is asked before each copy.
  virtual std::pair<Address, Bytes> locate(Id buffer) = 0;
  // Whether the program can still reach the buffer's memory; for state, in a way that cannot be repointed.
  virtual bool is_held(Id buffer) = 0;
  // The same, for polling. For state it may miss a hold, if that makes it quicker.
  virtual bool seems_held(Id buffer) { return is_held(buffer); }
  // For state. Points the program at a home, or with null at the buffer's memory; or throws, and does not.
  virtual void point_at(Id buffer, const Home& home, Bytes bytes) = 0;
  // For state. It changes with every write that the framework knows of.
  virtual int64_t mark(Id buffer) = 0;
  virtual Stream current_stream() = 0;
  // With a count, the budget covers all of the device's memory; without, only the buffers.
  virtual std::optional<Usage> usage() = 0;
  // How much more the host can spare. It is asked only before the tier grows.
  virtual Bytes host_room() { return kUnlimited; }
  // Runs something that may block for long, and calls none of the above.
  virtual void while_waiting(const std::function<void()>& wait) = 0;
};

}  // namespace stepkit::swap
