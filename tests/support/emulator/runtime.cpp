// The emulator's runtime and driver: two devices whose memory is the host's, and a third that is too old.
#include <cuda_runtime.h>
#include <nvtx3/nvToolsExt.h>

#include <atomic>
#include <cstdlib>
#include <mutex>

#include "blocks.h"
#include "core/errors.h"
#include "cuda/driver.h"
#include "streams.h"

using namespace emulator;

namespace {

constexpr int kDevices = 3;
constexpr int kOldDevice = 2;

int contexts[kDevices];
thread_local int* context = nullptr;
std::atomic<int> first_used = stepkit::kCpu;

// The state below is never destroyed, because a tier may outlive static objects.
std::mutex& mutex = *new std::mutex;
std::string& journal = *new std::string;
bool journal_open = false;
auto& pinned = *new std::map<void*, size_t>;
auto& graphs = *new std::vector<Graph>;
std::string& kernel_fault = *new std::string;
bool fault_is_unreported = false;
uintptr_t next_stream = 1000;
size_t pinned_bytes = 0;
size_t pin_limit = SIZE_MAX;

int current_device() { return static_cast<int>(context - contexts); }
Stream& stream_of(cudaStream_t handle) { return emulator::stream_of(current_device(), handle); }

// Makes a call under the lock, and notes it in the journal. As on a card, it needs a current device, and may
// report an earlier kernel's fault.
template <class Body>
cudaError_t call(const char* what, std::initializer_list<const void*> streams, Body body) {
  if (!context) return cudaErrorInvalidValue;
  const std::lock_guard lock(mutex);
  if (journal_open && what) {
    journal += stepkit::concat(what, " ", current_device());
    for (const void* stream : streams) journal += stepkit::concat(" ", reinterpret_cast<uintptr_t>(stream));
    journal += '\n';
  }
  pause_host();
  const cudaError_t status = body();
  resume_host();
  if (speeds() && what) host_waits_until(host_ns() + static_cast<int64_t>(speeds()->call_ns));
  return std::exchange(fault_is_unreported, false) ? cudaErrorLaunchFailure : status;
}

// For a call that CUDA counts as unsafe while a graph is being captured.
template <class Body>
cudaError_t unsafe_call(const char* what, std::initializer_list<const void*> streams, Body body) {
  return call(what, streams,
              [&] { return spoil_captures_unless_relaxed() ? cudaErrorStreamCaptureUnsupported : body(); });
}

template <class T>
cudaError_t answer(T* out, T value) {
  *out = value;
  return cudaSuccess;
}

cudaError_t refuse_captured_event() { return spoil_captures(), cudaErrorCapturedEvent; }

// New memory holds NaN, so that a kernel which counts on zeros is found out.
void* poisoned(size_t bytes) {
  void* memory = nullptr;
  return posix_memalign(&memory, 512, bytes) == 0 ? std::memset(memory, 0xff, bytes) : nullptr;
}

// For the tests' own calls, which name their device and leave the thread's as it was.
template <class Body>
const char* on_stream(int device, cudaStream_t handle, Body body) {
  int* const before = std::exchange(context, contexts + device);
  const cudaError_t status = call(nullptr, {}, [&] { return body(stream_of(handle)); });
  context = before;
  return status == cudaSuccess ? nullptr : cudaGetErrorString(status);
}

}  // namespace

// What tests/support/emulated.py calls. Those that work on a stream return an error's text, or null.
#pragma GCC visibility push(default)
extern "C" {

// What has been asked of the GPU since the last call: a line each, with the device and the streams.
const char* stepkit_emulator_journal() {
  static thread_local std::string taken;
  const std::lock_guard lock(mutex);
  journal_open = true;
  taken = std::exchange(journal, "");
  return taken.c_str();
}

// Refuses to pin more than `limit` bytes in all, and returns how many are pinned.
size_t stepkit_emulator_limit_pinning(size_t limit) {
  const std::lock_guard lock(mutex);
  pin_limit = limit;
  return pinned_bytes;
}

const char* stepkit_emulator_finish(int device, cudaStream_t handle) {
  return on_stream(device, handle, [](Stream& stream) { return run_until(stream.end()), cudaSuccess; });
}

const char* stepkit_emulator_finish_device(int device, cudaStream_t handle) {
  return on_stream(device, handle, [&](Stream&) { return run_everything(device), cudaSuccess; });
}

// These five are for the model of time. `given` is null to switch it off.
void stepkit_emulator_set_speeds(const Speeds* given) {
  set_speeds(given ? std::optional(*given) : std::nullopt);
}
int64_t stepkit_emulator_host_ns() { return host_ns(); }
void stepkit_emulator_delay_host(int64_t ns) { host_waits_until(host_ns() + ns); }
void stepkit_emulator_pause_host() { pause_host(); }
// Ends a pause, in which the host has done the work of a kernel that takes `ns`, or of none if that is 0.
void stepkit_emulator_resume_host(cudaStream_t handle, double ns) {
  if (ns > 0) {
    const std::lock_guard lock(mutex);
    host_waits_until(host_ns() + static_cast<int64_t>(speeds()->call_ns));
    emulator::stream_of(0, handle).occupy(speeds()->kernel_ns + ns);
  }
  resume_host();
}

const char* stepkit_emulator_set_eager(int device, cudaStream_t handle, size_t on) {
  return on_stream(device, handle, [&](Stream& stream) { return answer(&stream.is_eager, on != 0); });
}

const char* stepkit_emulator_copy(int device, cudaStream_t handle, void* dst, const void* src, size_t bytes) {
  return on_stream(device, handle,
                   [&](Stream& stream) { return submit(stream, [=] { std::memmove(dst, src, bytes); }); });
}

const char* stepkit_emulator_begin_capture(int device, cudaStream_t handle) {
  return on_stream(device, handle, begin_capture);
}

const char* stepkit_emulator_end_capture(int device, cudaStream_t handle, size_t* graph) {
  return on_stream(device, handle, [&](Stream& stream) {
    *graph = graphs.size();
    return end_capture(stream, graphs.emplace_back());
  });
}

const char* stepkit_emulator_replay(int device, cudaStream_t handle, size_t graph) {
  return on_stream(device, handle, [&](Stream& stream) {
    for (const auto& node : graphs.at(graph)) node(stream);
    return cudaSuccess;
  });
}

}  // extern "C"
#pragma GCC visibility pop

void nvtxRangePushA(const char* name) {
  const std::lock_guard lock(mutex);
  if (journal_open) journal += stepkit::concat("push ", name, "\n");
}
void nvtxRangePop() {
  const std::lock_guard lock(mutex);
  if (journal_open) journal += "pop\n";
}

namespace stepkit::cuda {

void* current_context() { return context; }
void set_current_context(void* next) { context = static_cast<int*>(next); }
Device context_device() { return context ? current_device() : kCpu; }
Device device_in_use() { return context ? context_device() : first_used.load(); }
int driver_version() { return CUDART_VERSION; }
std::vector<Card> list_cards() {
  return {{"Emulator", 7, 5, 1 << 30}, {"Emulator", 7, 5, 1 << 30}, {"Old Emulator", 6, 1, 1 << 30}};
}

}  // namespace stepkit::cuda

cudaError_t launch_grid(dim3 grid, dim3 block, cudaStream_t stream, std::function<void()> thread) {
  if (grid.x == 0 || grid.x > INT32_MAX || block.x == 0 || block.x > 1024) return cudaErrorInvalidValue;
  return call("launch", {stream}, [&] {
    if (current_device() == kOldDevice) return cudaErrorNoKernelImageForDevice;
    if (speeds()) stream_of(stream).occupy(speeds()->kernel_ns + speeds()->block_ns * grid.x);
    return submit(stream_of(stream), [=] {
      if (std::string fault = run_grid(grid, block, thread); !fault.empty()) {
        kernel_fault = std::move(fault);
        fault_is_unreported = true;
      }
    });
  });
}

long long clock64() { return real_ns(); }

const char* cudaGetErrorName(cudaError_t status) {
#define STEPKIT_NAME(name) #name,
  constexpr const char* kNames[] = {STEPKIT_EMULATED_ERRORS(STEPKIT_NAME)};
  return kNames[status];
}
const char* cudaGetErrorString(cudaError_t status) {
  return status == cudaErrorLaunchFailure ? kernel_fault.c_str() : cudaGetErrorName(status);
}
cudaError_t cudaGetDeviceCount(int* count) { return answer(count, kDevices); }

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int) {
  // With a bus of four bits, the memory's clock in kHz is its bytes in a millisecond.
  if (which == cudaDevAttrGlobalMemoryBusWidth) return answer(value, 4);
  if (which == cudaDevAttrMemoryClockRate)
    return answer(value, static_cast<int>(speeds() ? 1e6 * speeds()->memory_bytes_per_ns : 2e9));
  return answer(value, which == cudaDevAttrMultiProcessorCount ? 3 : 1'000'000);
}

cudaError_t cudaSetDevice(int device) {
  if (device < 0 || device >= kDevices) return cudaErrorInvalidValue;
  int none = stepkit::kCpu;
  first_used.compare_exchange_strong(none, device);
  return answer(&context, contexts + device);
}

cudaError_t cudaDeviceSynchronize() {
  return call("wait", {}, [] {
    if (spoil_captures()) return cudaErrorStreamCaptureUnsupported;
    return run_everything(current_device()), cudaSuccess;
  });
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) {
  return call(nullptr, {}, [&] { return answer(stream, reinterpret_cast<cudaStream_t>(next_stream++)); });
}
cudaError_t cudaStreamDestroy(cudaStream_t) { return cudaSuccess; }
cudaError_t cudaStreamSynchronize(cudaStream_t handle) {
  return unsafe_call("wait", {handle}, [&] {
    Stream& stream = stream_of(handle);
    if (stream.capture) return spoil_captures(), cudaErrorStreamCaptureUnsupported;
    return host_waits_until(stream.busy_until_ns), run_until(stream.end()), cudaSuccess;
  });
}
cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* out) {
  return call(nullptr, {}, [&] {
    return answer(out,
                  stream_of(stream).capture ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone);
  });
}
cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(*mode, capture_mode());
  return cudaSuccess;
}
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  return call("follow", {stream, reinterpret_cast<void*>(event->stream)},
              [&] { return event->hold_up(stream_of(stream)); });
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  return call(nullptr, {}, [&] {
    return answer(event, new EmulatedEvent{current_device(), flags != cudaEventDisableTiming});
  });
}
cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return call(nullptr, {}, [&] { return event->record(stream_of(stream), false); });
}
cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags) {
  return call("record", {stream},
              [&] { return event->record(stream_of(stream), flags == cudaEventRecordExternal); });
}
cudaError_t cudaEventQuery(cudaEvent_t event) {
  return unsafe_call(nullptr, {}, [&] {
    if (event->node) return refuse_captured_event();
    return event->last && !event->last->is_done() ? cudaErrorNotReady : cudaSuccess;
  });
}
cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  return unsafe_call("wait", {reinterpret_cast<void*>(event->stream)}, [&] {
    if (event->node) return refuse_captured_event();
    if (event->last) host_waits_until(*event->last->nanoseconds), run_until(event->last->point);
    return cudaSuccess;
  });
}
cudaError_t cudaEventElapsedTime(float* ms, cudaEvent_t start, cudaEvent_t stop) {
  return unsafe_call(nullptr, {}, [&] {
    if (start->node || stop->node) return refuse_captured_event();
    if (!start->last || !stop->last || !start->is_timed || !stop->is_timed)
      return cudaErrorInvalidResourceHandle;
    if (!start->last->point.reached() || !stop->last->point.reached()) return cudaErrorNotReady;
    return answer(ms, static_cast<float>(*stop->last->nanoseconds - *start->last->nanoseconds) / 1e6f);
  });
}

cudaError_t cudaMalloc(void** memory, size_t bytes) {
  return unsafe_call("allocate", {}, [&] { return answer(memory, poisoned(bytes)); });
}
cudaError_t cudaHostAlloc(void** memory, size_t bytes, unsigned) {
  return unsafe_call("allocate", {}, [&] {
    if (pinned_bytes + bytes > pin_limit) return cudaErrorMemoryAllocation;
    pinned_bytes += pinned[*memory = poisoned(bytes)] = bytes;
    return cudaSuccess;
  });
}
// Only cudaFree waits for the device. Work that still uses freed memory is AddressSanitizer's to find.
cudaError_t cudaFreeHost(void* memory) {
  return unsafe_call("free", {}, [&] {
    pinned_bytes -= pinned.extract(memory).mapped();
    return std::free(memory), cudaSuccess;
  });
}
cudaError_t cudaFree(void* memory) {
  return unsafe_call("free", {},
                     [&] { return run_everything(current_device()), std::free(memory), cudaSuccess; });
}
cudaError_t cudaMemsetAsync(void* memory, int value, size_t bytes, cudaStream_t stream) {
  return call("fill", {stream},
              [&] { return submit(stream_of(stream), [=] { std::memset(memory, value, bytes); }); });
}
cudaError_t cudaMemcpyAsync(void* dst, const void* src, size_t bytes, cudaMemcpyKind, cudaStream_t stream) {
  return call("copy", {stream}, [&] {
    if (speeds()) stream_of(stream).occupy(static_cast<double>(bytes) / speeds()->link_bytes_per_ns);
    return submit(stream_of(stream), [=] { std::memcpy(dst, src, bytes); });
  });
}
