// CUDA devices and streams, for code that is compiled without CUDA's headers.
#pragma once

#include <string>
#include <vector>

#include "core/array.h"

namespace stepkit::cuda {

// A cudaStream_t; 0 is the legacy default stream.
using Stream = uintptr_t;

// Where work is queued.
struct Queue {
  Device device;
  Stream stream;
};

// The toolkit and architectures that this module was built with; empty in a CPU-only build.
std::string build();

// This thread's current device, or else the first that the process is using, or else kCpu. It may be one
// that stepkit cannot use. This never starts the driver, so a later fork stays safe.
Device device_in_use();

struct Card {
  std::string name;
  int major;
  int minor;
  size_t memory_bytes;
  std::string why_unusable{};  // empty if this build can use the card
};

struct Inventory {
  int driver_version = 0;  // 1000 * major + 10 * minor; 0 without a driver
  std::vector<Card> cards{};
  std::string reason{};  // why no card can be used; empty if one can

  // Empty if the device can be used.
  const std::string& why_unusable(Device device) const {
    static const std::string absent = "there is no such device";
    const auto index = static_cast<size_t>(device);
    return index < cards.size() ? cards[index].why_unusable : reason.empty() ? absent : reason;
  }
};
// Starts the driver. Never throws.
const Inventory& inventory();

// The bandwidth of a card's memory, by its specification. Asking takes up to a millisecond.
double memory_bytes_per_ms(Device device);

void synchronize_device(Device device);
void synchronize_stream(Queue queue);
// Makes later work in `queue` wait for what is now in `other`, a stream of the same device.
void order_after(Queue queue, Stream other);
// A stream that does not synchronise with the default one.
Stream create_stream(Device device);
// Waits for the stream's work. Never throws.
void destroy_stream(Queue queue);

// Exactly this much page-locked memory, or 0 if the system refuses.
Address pin(size_t bytes, Device device);
// Never throws.
void unpin(Address memory, Device device);

void copy_async(Address dst, Address src, size_t bytes, Queue queue);
// See core/checksum.h. The second call copies each piece of the device's memory that no longer has the
// checksum which the first call stored. `host` is pinned memory, and `checksums` may be.
void take_checksums(Address device, int64_t bytes, Address checksums, Queue queue);
void copy_changed_pieces(Address host, Address device, int64_t bytes, Address checksums, Queue queue);
// Sets the int at `differs`, which may be pinned memory, if any piece no longer has its stored checksum.
void compare_checksums(Address device, int64_t bytes, Address checksums, Address differs, Queue queue);

// NVTX ranges of this thread, for Nsight.
void push_range(const char* name);
void pop_range();

// For benchmarks: pushes everything out of the L2 cache, using a buffer that release_cached_memory frees.
void flush_cache(Queue queue);
void release_cached_memory();
// For benchmarks: keeps a queue busy for at least `ms`. It ends by itself, so nothing can deadlock behind it.
void hold(Queue queue, double ms);

}  // namespace stepkit::cuda
