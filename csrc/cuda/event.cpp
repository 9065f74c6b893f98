#include "cuda/event.h"

#include "cuda/pool.h"
#include "cuda/runtime.h"

namespace stepkit::cuda {
namespace {

Pool& idle_events(Device device) {
  static Pool* const pools = new Pool[kLastDevice + 1];
  return pools[device];
}

cudaEvent_t event(void* handle) { return static_cast<cudaEvent_t>(handle); }

}  // namespace

// A graph may go on recording a captured event, so that one is never handed out again.
Event::~Event() {
  if (handle_ && !captured_) idle_events(device_).give(handle_);
}

void Event::record(Queue queue) { record(queue, true); }
bool Event::record_unless_capturing(Queue queue) { return record(queue, false); }

bool Event::record(Queue queue, bool even_if_capturing) {
  const DeviceScope scope(queue.device);
  if (device_ != queue.device) {
    Event fresh;
    fresh.handle_ = idle_events(queue.device).take();
    if (!fresh.handle_) {
      cudaEvent_t created;
      check(cudaEventCreateWithFlags(&created, cudaEventDefault), "create an event");
      fresh.handle_ = created;
    }
    fresh.device_ = queue.device;
    *this = std::move(fresh);
  }
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  if (queue.stream != 0) check(cudaStreamIsCapturing(handle(queue.stream), &status), "query the stream");
  const bool capturing = status != cudaStreamCaptureStatusNone;
  if (capturing && !even_if_capturing) return false;
  captured_ |= capturing;
  check(cudaEventRecordWithFlags(event(handle_), handle(queue.stream),
                                 capturing ? cudaEventRecordExternal : cudaEventRecordDefault),
        "record an event");
  return true;
}

bool Event::done() const {
  const DeviceScope scope(device_);
  const cudaError_t status = cudaEventQuery(event(handle_));
  if (status == cudaErrorNotReady) return false;
  check(status, "query an event");
  return true;
}

void Event::wait() const {
  const DeviceScope scope(device_);
  check(cudaEventSynchronize(event(handle_)), "wait for an event");
}

void Event::hold_up(Stream stream) const {
  const DeviceScope scope(device_);
  check(cudaStreamWaitEvent(handle(stream), event(handle_), 0), "order a stream behind an event");
}

double Event::ms_since(const Event& start) const {
  const DeviceScope scope(device_);
  float ms = 0;
  check(cudaEventElapsedTime(&ms, event(start.handle_), event(handle_)),
        captured_ ? "read a timer whose graph has not been replayed" : "read a timer");
  return ms;
}

// In the default mode, asking about an event spoils a capture that is under way.
struct EventReader::State {
  explicit State(Device device) : scope(device) {
    check(cudaThreadExchangeStreamCaptureMode(&mode), "set the capture mode");
  }
  ~State() { cudaThreadExchangeStreamCaptureMode(&mode); }

  DeviceScope scope;
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
};

EventReader::EventReader(Device device) : state_(std::make_unique<State>(device)) {}
EventReader::~EventReader() = default;

std::optional<double> EventReader::ms_between(const Event& start, const Event& end) const {
  float ms = 0;
  const cudaError_t status = cudaEventElapsedTime(&ms, event(start.handle_), event(end.handle_));
  if (status == cudaErrorNotReady) return std::nullopt;
  check(status, "read an event");
  return ms;
}

}  // namespace stepkit::cuda
