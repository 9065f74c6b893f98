// What the engine asks of a front end, which owns the device memory.
#pragma once

#include <algorithm>
#include <functional>
#include <optional>

#include "budget/engine/temporaries.h"
#include "budget/engine/tier.h"

namespace stepkit::budget {

using Id = int64_t;

struct Use {
  Id buffer;
  bool writes;
};

inline bool includes(const std::vector<Use>& uses, Id buffer) {
  return std::any_of(uses.begin(), uses.end(), [buffer](const Use& use) { return use.buffer == buffer; });
}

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
  // The program can move or resize memory while it refers to it, so this is asked before each copy.
  virtual std::pair<Address, Bytes> locate(Id buffer) = 0;
  // Whether the program refers to the buffer's memory; for state, in any way but through the tensors that
  // move with it. Unless `exactly`, it may miss a holder of state, if that makes it quicker.
  virtual bool is_held(Id buffer, bool exactly) = 0;
  // Calls `copy`, and points state's storage at a host block, or with null at its device memory. None of
  // the program's code runs between the two. If the state is held it does neither, and returns false.
  // `copy` is told what `may_have_changed` would return.
  using Copying = std::function<void(bool may_have_changed)>;
  virtual bool repoint(Id buffer, const HostBlock& block, Bytes bytes, const Copying& copy) = 0;
  // Whether state is weights that no update will change. The buffer may have been removed.
  virtual bool is_frozen(Id) { return false; }
  // For Store::stage. The first starts to watch state that has just been evicted, if it is frozen. The second
  // returns false only if it is watched, and the program cannot have written to it since.
  virtual void watch_frozen(Id) {}
  virtual bool may_have_changed(Id) { return true; }
  // The current stream.
  virtual Stream stream() = 0;
  // With a count, the budget covers all of the device's memory; without, only the buffers. Within one call of
  // the engine, the answer may be reused until memory is allocated or freed.
  virtual std::optional<Usage> usage() = 0;
  // The highest that the count has been since the last call, if the allocator can tell.
  virtual std::optional<Bytes> take_peak() { return std::nullopt; }
  // Asks the allocator to keep no spare memory beyond this many bytes in all, until further notice.
  virtual void limit_spare(std::optional<Bytes>) {}
  // Of the counted memory that is in no buffer, what is known to be of each kind.
  virtual ByKind unmanaged_bytes() { return {}; }
  // Names the rest, for an op that has just ended. It had so many such bytes at its start and at its peak.
  virtual Temporaries temporaries(Bytes /*at_start*/, Bytes /*at_peak*/) { return nullptr; }
  // Sentences for a BudgetError: where the program is, or was in the op that has ended, and what would help.
  virtual std::string explain(Bytes /*needed*/, bool /*op_has_ended*/) { return {}; }
  // How much more the host can spare. It is asked only before the tier grows.
  virtual Bytes host_room() { return kUnlimited; }
  // Whether the front end could recompute a resident buffer. If so, it is discarded next.
  virtual bool prepare_discard(Id) { return false; }
  // Runs something that may block for long, and calls none of the above.
  virtual void while_waiting(const std::function<void()>& wait) = 0;
};

}  // namespace stepkit::budget
