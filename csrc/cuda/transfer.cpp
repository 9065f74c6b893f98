#include "cuda/transfer.h"

#include "cuda/runtime.h"

namespace stepkit::cuda {
namespace {

// At exit the driver may be gone, and with it all there was to release.
template <class Release>
void release_quietly(Device device, Release release) {
  try {
    const DeviceScope scope(device);
    release();
  } catch (const std::runtime_error&) {
  }
}

}  // namespace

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
