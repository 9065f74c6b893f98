// A CPU allocator for PyTorch that keeps the figures of its GPU allocator, and can run out as that one does.
#include <c10/core/CPUAllocator.h>

#include <algorithm>
#include <cstdlib>
#include <mutex>

namespace {

struct Counts {
  int64_t current, ever, most, capacity;
};

// Before each block. Memory from an earlier round of counting is freed without a trace.
struct alignas(64) Header {
  int64_t bytes, round;
};

std::mutex mutex;
Counts counts;
int64_t round_number = 0;

void release(void* data) {
  if (!data) return;
  Header* const header = static_cast<Header*>(data) - 1;
  const std::lock_guard lock(mutex);
  if (header->round == round_number) counts.current -= header->bytes;
  delete[] header;
}

struct Counting : c10::Allocator {
  c10::DataPtr allocate(size_t size) override {
    if (size == 0) return {nullptr, nullptr, release, c10::kCPU};
    const auto bytes = static_cast<int64_t>((size + 511) / 512 * 512);  // as a GPU's blocks are
    const std::lock_guard lock(mutex);
    TORCH_CHECK_WITH(OutOfMemoryError, counts.current + bytes <= counts.capacity,
                     "Out of memory. Tried to allocate ", bytes, " bytes.");
    counts.ever += bytes;
    counts.most = std::max(counts.most, counts.current += bytes);
    Header* const header = new Header[1 + (size + sizeof(Header) - 1) / sizeof(Header)];
    *header = {bytes, round_number};
    return {header + 1, header + 1, release, c10::kCPU};
  }
  c10::DeleterFnPtr raw_deleter() const override { return release; }
  void copy_data(void* to, const void* from, size_t count) const override {
    default_copy_data(to, from, count);
  }
} counting;

}  // namespace

extern "C" Counts* start_counting() {
  const std::lock_guard lock(mutex);
  ++round_number;
  counts = {0, 0, 0, int64_t{1} << 40};
  c10::SetCPUAllocator(&counting);
  return &counts;
}

extern "C" void stop_counting() {
  counts.capacity = INT64_MAX / 2;  // for storages that remember this allocator
  c10::SetCPUAllocator(c10::GetDefaultCPUAllocator());
}
