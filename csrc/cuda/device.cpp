#include "cuda/device.h"

#include "cuda/runtime.h"

// Some packagings of the toolkit leave NVTX out.
#if __has_include(<nvtx3/nvToolsExt.h>)
#include <nvtx3/nvToolsExt.h>
#else
static void nvtxRangePushA(const char*) {}
static void nvtxRangePop() {}
#endif

namespace stepkit::cuda {

// Memory transfers twice in each cycle. Some cards that share the host's memory report no clock.
double memory_bytes_per_ms(Device device) {
  constexpr double kLeastBytesPerMs = 5e7;
  const double kilohertz = attribute(cudaDevAttrMemoryClockRate, device);
  const double bytes_per_ms = 2 * kilohertz * attribute(cudaDevAttrGlobalMemoryBusWidth, device) / 8;
  return bytes_per_ms > 0 ? bytes_per_ms : kLeastBytesPerMs;
}

void synchronize_device(Device device) {
  const DeviceScope scope(device);
  check(cudaDeviceSynchronize(), "finish the device's work");
}

void synchronize_stream(Queue queue) {
  const DeviceScope scope(queue.device);
  check(cudaStreamSynchronize(handle(queue.stream)), "finish the stream's work");
}

void order_after(Queue queue, Stream other) {
  const DeviceScope scope(queue.device);
  cudaEvent_t event;
  check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "create an event");
  cudaError_t status = cudaEventRecord(event, handle(other));
  if (status == cudaSuccess) status = cudaStreamWaitEvent(handle(queue.stream), event, 0);
  cudaEventDestroy(event);
  check(status, "order two streams");
}

void push_range(const char* name) { nvtxRangePushA(name); }
void pop_range() { nvtxRangePop(); }

// Ignores errors: at exit the driver may already have freed everything.
template <class Release>
static void release_quietly(Device device, Release release) {
  try {
    const DeviceScope scope(device);
    release();
  } catch (const std::runtime_error&) {
  }
}

Stream create_stream(Device device) {
  const DeviceScope scope(device);
  cudaStream_t stream;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "create a stream");
  return reinterpret_cast<Stream>(stream);
}

void destroy_stream(Queue queue) {
  release_quietly(queue.device, [&] {
    cudaStreamSynchronize(handle(queue.stream));
    cudaStreamDestroy(handle(queue.stream));
  });
}

Address pin(size_t bytes, Device device) {
  const DeviceScope scope(device);
  void* memory = nullptr;
  const cudaError_t status = cudaHostAlloc(&memory, bytes, cudaHostAllocPortable | cudaHostAllocMapped);
  if (status == cudaErrorMemoryAllocation || status == cudaErrorOperatingSystem) return 0;
  check(status, "pin host memory");
  return reinterpret_cast<Address>(memory);
}

void unpin(Address memory, Device device) {
  release_quietly(device, [&] {
    cudaDeviceSynchronize();  // kernels may be using it
    cudaFreeHost(reinterpret_cast<void*>(memory));
  });
}

void copy_async(Address dst, Address src, size_t bytes, Queue queue) {
  const DeviceScope scope(queue.device);
  check(cudaMemcpyAsync(reinterpret_cast<void*>(dst), reinterpret_cast<const void*>(src), bytes,
                        cudaMemcpyDefault, handle(queue.stream)),
        "copy between the GPU and the host");
}

}  // namespace stepkit::cuda
