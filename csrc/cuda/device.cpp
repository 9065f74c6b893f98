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

void synchronize_device(Device device) {
  const DeviceScope scope(device);
  check(cudaDeviceSynchronize(), "finish the device's work");
}

void synchronize_stream(Queue queue) {
  const DeviceScope scope(queue.device);
  check(cudaStreamSynchronize(handle(queue.stream)), "finish the stream's work");
}

void follow(Queue queue, Stream other) {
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

void copy_to_host(void* dst, Address src, size_t bytes, Queue queue) {
  const DeviceScope scope(queue.device);
  check(cudaMemcpyAsync(dst, reinterpret_cast<const void*>(src), bytes, cudaMemcpyDefault,
                        handle(queue.stream)),
        "copy to the host");
  synchronize_stream(queue);
}

}  // namespace stepkit::cuda
