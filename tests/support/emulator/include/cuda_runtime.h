// As much of CUDA as stepkit uses, on the CPU. Work is queued in streams and run in an awkward order
// (streams.cpp), and a block's threads meet at barriers and shuffles as on a card (blocks.cpp).
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>
#include <memory>
#include <tuple>
#include <utility>

#define CUDART_VERSION 12010
#define __host__
#define __device__
#define __global__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static __attribute__((section("emulated_shared")))

struct dim3 {
  unsigned x;
  explicit constexpr dim3(unsigned count = 1) : x(count) {}
};
// One kernel runs at a time, under the emulator's lock.
inline dim3 threadIdx, blockIdx, gridDim;

void __syncthreads(int line = __builtin_LINE());
// The value that lane `source` of this warp offers.
uint64_t shuffle_bits(unsigned mask, uint64_t value, unsigned source);
long long clock64();

template <class T>
T shuffle(unsigned mask, T value, unsigned source) {
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof value);
  bits = shuffle_bits(mask, bits, source < 32 ? source : threadIdx.x % 32);
  std::memcpy(&value, &bits, sizeof value);
  return value;
}
template <class T>
T __shfl_down_sync(unsigned mask, T value, unsigned apart) {
  return shuffle(mask, value, threadIdx.x % 32 + apart);
}
template <class T>
T __shfl_xor_sync(unsigned mask, T value, int apart) {
  return shuffle(mask, value, threadIdx.x % 32 ^ static_cast<unsigned>(apart));
}

inline float __uint_as_float(unsigned bits) {
  float value;
  std::memcpy(&value, &bits, sizeof value);
  return value;
}
inline unsigned __float_as_uint(float value) {
  unsigned bits;
  std::memcpy(&bits, &value, sizeof bits);
  return bits;
}

#define STEPKIT_EMULATED_ERRORS(X)     \
  X(cudaSuccess)                       \
  X(cudaErrorInvalidValue)             \
  X(cudaErrorInvalidResourceHandle)    \
  X(cudaErrorMemoryAllocation)         \
  X(cudaErrorOperatingSystem)          \
  X(cudaErrorNoKernelImageForDevice)   \
  X(cudaErrorNotReady)                 \
  X(cudaErrorUnsupportedPtxVersion)    \
  X(cudaErrorLaunchFailure)            \
  X(cudaErrorCapturedEvent)            \
  X(cudaErrorStreamCaptureUnsupported) \
  X(cudaErrorStreamCaptureInvalidated) \
  X(cudaErrorStreamCaptureIsolation)   \
  X(cudaErrorStreamCaptureUnjoined)
#define STEPKIT_LIST(name) name,
enum cudaError_t { STEPKIT_EMULATED_ERRORS(STEPKIT_LIST) };
#undef STEPKIT_LIST

enum cudaDeviceAttr {
  cudaDevAttrClockRate,
  cudaDevAttrGlobalMemoryBusWidth,
  cudaDevAttrL2CacheSize,
  cudaDevAttrMemoryClockRate,
  cudaDevAttrMultiProcessorCount
};
enum cudaMemcpyKind { cudaMemcpyDefault };
enum cudaStreamCaptureStatus { cudaStreamCaptureStatusNone, cudaStreamCaptureStatusActive };
enum cudaStreamCaptureMode { cudaStreamCaptureModeGlobal, cudaStreamCaptureModeRelaxed };
inline constexpr unsigned cudaEventDefault = 0, cudaEventDisableTiming = 2;
inline constexpr unsigned cudaEventRecordDefault = 0, cudaEventRecordExternal = 1;
inline constexpr unsigned cudaStreamNonBlocking = 1;
inline constexpr unsigned cudaHostAllocPortable = 1, cudaHostAllocMapped = 2;

using cudaStream_t = struct EmulatedStream*;
using cudaEvent_t = struct EmulatedEvent*;

const char* cudaGetErrorName(cudaError_t status);
const char* cudaGetErrorString(cudaError_t status);
cudaError_t cudaGetDeviceCount(int* count);
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int device);
cudaError_t cudaSetDevice(int device);
cudaError_t cudaDeviceSynchronize();
cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags);
cudaError_t cudaStreamDestroy(cudaStream_t stream);
cudaError_t cudaStreamSynchronize(cudaStream_t stream);
cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status);
cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode);
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags);
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags);
cudaError_t cudaEventDestroy(cudaEvent_t event);
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream);
cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags);
cudaError_t cudaEventQuery(cudaEvent_t event);
cudaError_t cudaEventSynchronize(cudaEvent_t event);
cudaError_t cudaEventElapsedTime(float* ms, cudaEvent_t start, cudaEvent_t stop);
cudaError_t cudaMalloc(void** memory, size_t bytes);
cudaError_t cudaHostAlloc(void** memory, size_t bytes, unsigned flags);
cudaError_t cudaFree(void* memory);
cudaError_t cudaFreeHost(void* memory);
cudaError_t cudaMemsetAsync(void* memory, int value, size_t bytes, cudaStream_t stream);
cudaError_t cudaMemcpyAsync(void* dst, const void* src, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream);

cudaError_t launch_grid(dim3 grid, dim3 block, cudaStream_t stream, std::function<void()> thread);

// The arguments are copied at the launch, and the memory that they point at is not.
template <class... Parameters, size_t... kIndex>
std::function<void()> bind_kernel(void (*kernel)(Parameters...), void** arguments,
                                  std::index_sequence<kIndex...>) {
  auto copies = std::make_shared<std::tuple<Parameters...>>(*static_cast<Parameters*>(arguments[kIndex])...);
  return [kernel, copies] { std::apply(kernel, *copies); };
}

template <class... Parameters>
cudaError_t cudaLaunchKernel(void (*kernel)(Parameters...), dim3 grid, dim3 block, void** arguments, size_t,
                             cudaStream_t stream) {
  static_assert((sizeof(Parameters) + ...) <= 32764);
  return launch_grid(grid, block, stream,
                     bind_kernel(kernel, arguments, std::index_sequence_for<Parameters...>()));
}
