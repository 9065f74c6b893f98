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
  Bytes capacity;  // the most that the allocator would hand out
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
  // Whether the program refers to the buffer's memory. For state, references through the tensors that move
  // with it do not count. Unless `exactly`, the check may miss a holder of state in order to be quicker.
  virtual bool is_held(Id buffer, bool exactly) = 0;
  // Calls `copy`, then points the state's storage at `block`, or at its device memory if `block` is null.
  // None of the program's code runs in between. If the state is held, does neither and returns false. `copy`
  // is told what `may_have_changed` would return.
  using Copying = std::function<void(bool may_have_changed)>;
  virtual bool repoint(Id buffer, const HostBlock& block, Bytes bytes, const Copying& copy) = 0;
  // Whether another thread may be writing to state. If not, none starts to until this thread next calls
  // the client.
  virtual bool may_others_write_state() { return false; }
  // Whether the state is a weight that no update will change. The buffer may have been removed.
  virtual bool is_frozen(Id) { return false; }
  // For Store::stage. `watch_frozen` starts to watch for writes to state that has just been evicted, if it is
  // frozen. `may_have_changed` is false only if the state is watched and cannot have been written since.
  virtual void watch_frozen(Id) {}
  virtual bool may_have_changed(Id) { return true; }
  // The current stream.
  virtual Stream stream() = 0;
  // If this returns a count, the budget covers all of the device's memory; otherwise, only the buffers.
  // Within one call of the engine, the answer may be reused until memory is allocated or freed.
  virtual std::optional<Usage> usage() = 0;
  // The highest that the count has been since the last call, if the allocator can tell.
  virtual std::optional<Bytes> take_peak() { return std::nullopt; }
  // Asks the allocator to keep no spare memory beyond this many bytes in all, until further notice.
  virtual void limit_spare(std::optional<Bytes>) {}
  // Of the counted memory that is in no buffer, what is known to be of each kind.
  virtual ByKind unmanaged_bytes() { return {}; }
  // Names the memory that is in no buffer and of no known kind, given its bytes in the op just ended.
  virtual Temporaries temporaries(Bytes /*at_start*/, Bytes /*at_peak*/) { return nullptr; }
  // Sentences for a BudgetError: where the program is, or was in the op that has ended, and what would help.
  virtual std::string explain(Bytes /*needed*/, bool /*op_has_ended*/) { return {}; }
  // How much more memory the host can spare. Asked only before the tier grows.
  virtual Bytes host_room() { return kUnlimited; }
  // Whether nothing but replays would still read the buffer, as after its branch of a graph was dropped.
  virtual bool is_left_to_replays(Id) { return false; }
  // Whether the front end could recompute a resident buffer. If so, it is discarded next.
  virtual bool prepare_discard(Id) { return false; }
  // Runs `wait`, which may block for long, and which calls no other method of the client.
  virtual void while_waiting(const std::function<void()>& wait) = 0;
};

}  // namespace stepkit::budget
