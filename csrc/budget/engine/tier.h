// Where buffers go when they leave the device.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "budget/engine/host_blocks.h"
#include "memory/heap.h"
#include "timing/timer.h"

namespace stepkit::budget {

using cuda::Stream;

// A piece of a host copy: in a tier's linear space, or in a HostBlock.
struct Extent {
  Bytes offset;
  Bytes bytes;
  char* block = nullptr;  // if set, `offset` is not used
};

// The host copy of a buffer of state.
struct StateCopy {
  HostBlock block{};
  // Of the contents when they were last fetched; see core/checksum.h. Null until the first fetch.
  HostBlock checksums{};
};

class Copy {
 public:
  Copy(bool is_outward, Bytes size) : outward(is_outward), bytes(size) {}
  virtual ~Copy() = default;

  virtual bool done() = 0;
  // Orders later work in `stream` behind the copy, which on the CPU means waiting. Throws if the copy failed.
  virtual void finish(Stream stream) = 0;
  // Drops the copy if it has not begun. `finish` is still needed.
  virtual void cancel() {}
  // Waits on the host. Returns whether the copy was made, and so whether its marks are set.
  virtual bool wait() = 0;

  const bool outward;
  Bytes bytes;  // that are known to be transferred
  timing::Mark started;
  timing::Mark ended;
};

// Host storage, addressed as one linear *space*. Copies in one direction run in order. The destructor waits
// for all copies.
class Tier {
 public:
  virtual ~Tier() = default;

  // Makes the space this large, or throws and stays as it was.
  virtual void grow(Bytes capacity) = 0;
  // Shrinks the space as far as it can, down to `capacity`, and returns the new size.
  virtual Bytes shrink(Bytes capacity) = 0;
  // Allocates memory for HostBlocks, outside the linear space.
  virtual HostBlock map(Bytes bytes) = 0;
  // The copy starts after the work now in `stream`.
  virtual std::shared_ptr<Copy> copy(bool outward, Address memory, std::vector<Extent> extents, Bytes bytes,
                                     Stream stream) = 0;
  // These two copy state, which the program may use straight afterwards. So on the CPU the copy has been made
  // when they return. `fetch_state` takes checksums, and `write_back` skips the pieces that still match them.
  virtual std::shared_ptr<Copy> fetch_state(StateCopy& copy, Address memory, Bytes bytes, Stream stream) = 0;
  virtual std::shared_ptr<Copy> write_back(const StateCopy& copy, Address memory, Bytes bytes,
                                           Stream stream) = 0;
  // Says that the state will be fetched soon.
  virtual void read_ahead(const StateCopy&, Bytes) {}
  // Makes all later copies wait for the work now in `stream`.
  virtual void order_after(Stream stream) = 0;
  // Says that the program may now compute on the blocks.
  virtual void expect_direct_use() {}
  // See memory::MappedFile.
  virtual bool must_remap() const { return false; }
  virtual void remap() {}
};

// Pinned host memory, with a copy stream each way.
std::unique_ptr<Tier> make_pinned_tier(Device device);
// Spill files, with a thread each way. For a budget of all tensors, its blocks stay out of the resident
// memory, and while no core is idle the threads that compute make its copies.
std::unique_ptr<Tier> make_spill_tier(const std::string& directory, bool counts_all_tensors);
// A tier with a copy thread each way, over any storage. `transfer` copies one extent.
using Transfer = std::function<void(bool outward, Extent extent, Address memory)>;
std::unique_ptr<Tier> make_threaded_tier(Transfer transfer, std::function<HostBlock(Bytes)> map);

}  // namespace stepkit::budget
