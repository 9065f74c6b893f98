// Puts a GPU in a known state before a timed run.
#include <mutex>

#include "cuda/runtime.h"

namespace stepkit::cuda {
namespace {

__global__ void spin(const long long cycles) {
  const long long start = clock64();
  while (clock64() - start < cycles) {
  }
}

std::mutex buffers_mutex;
void* flush_buffers[kLastDevice + 1];

}  // namespace

void hold(Queue queue, double ms) {
  // The peak rate, in kHz. Asking for it can take a millisecond.
  thread_local int rates[kLastDevice + 1];
  int& rate = rates[queue.device];
  if (rate == 0) rate = attribute(cudaDevAttrClockRate, queue.device);
  const DeviceScope scope(queue.device);
  launch(spin, 1, 1, queue.stream, static_cast<long long>(ms * rate));
}

void flush_cache(Queue queue) {
  const DeviceScope scope(queue.device);
  const size_t bytes = 2 * static_cast<size_t>(attribute(cudaDevAttrL2CacheSize, queue.device));
  const std::lock_guard lock(buffers_mutex);
  void*& buffer = flush_buffers[queue.device];
  if (!buffer) check(cudaMalloc(&buffer, bytes), "allocate the buffer that flushes the cache");
  check(cudaMemsetAsync(buffer, 0, bytes, handle(queue.stream)), "flush the cache");
}

void release_cached_memory() {
  const std::lock_guard lock(buffers_mutex);
  for (Device device = 0; device <= kLastDevice; ++device) {
    if (!flush_buffers[device]) continue;
    const DeviceScope scope(device);
    check(cudaFree(flush_buffers[device]), "free memory");
    flush_buffers[device] = nullptr;
  }
}

}  // namespace stepkit::cuda
