// Nothing runs until the host waits for it, or for something that depends on it. And before a piece of work
// runs, so does all that was submitted after it to other streams and is free to. So wherever a dependency is
// missing, the two pieces of work run in the wrong order.
#include "streams.h"

#include <algorithm>
#include <set>
#include <thread>

namespace emulator {
namespace {

// About as many launches as a driver queues before it makes the host wait.
constexpr size_t kLaunchSlots = 1024;
constexpr uintptr_t kLegacyHandle = 1, kPerThreadHandle = 2;

// Never destroyed, because a tier may outlive static objects.
auto& streams = *new std::map<std::tuple<int, uintptr_t, std::thread::id>, Stream>;
auto& busy = *new std::set<Stream*>;  // those with a backlog
auto& captures = *new std::vector<std::shared_ptr<Capture>>;
uint64_t submitted = 0;

bool is_ready(const Work& work) {
  return std::all_of(work.after.begin(), work.after.end(), [](Point point) { return point.reached(); });
}

void run_first(Stream& stream) {
  const Work work = std::move(stream.backlog.front());
  stream.backlog.pop_front();
  if (stream.backlog.empty()) busy.erase(&stream);
  stream.slots_taken -= work.takes_slot;
  if (work.run) work.run();
  ++stream.finished;
}

// The stream whose first work is ready and was submitted last. `stream`'s is ready.
Stream& latest_ready(Stream& stream) {
  Stream* latest = &stream;
  for (Stream* other : busy) {
    const Work& work = other->backlog.front();
    if (work.serial > latest->backlog.front().serial && is_ready(work)) latest = other;
  }
  return *latest;
}

void enqueue(Stream& stream, std::function<void()> run, std::vector<Point> after, bool takes_slot) {
  // The legacy stream and the per-thread streams wait for each other.
  for (Stream* other : busy) {
    if (other->device == stream.device && stream.kind + other->kind == Stream::kLegacy + Stream::kPerThread)
      after.push_back(other->end());
  }
  while (takes_slot && stream.slots_taken == kLaunchSlots) run_until({&stream, stream.finished + 1});
  stream.slots_taken += takes_slot;
  stream.backlog.push_back({std::move(run), std::move(after), ++submitted, takes_slot});
  busy.insert(&stream);
  if (stream.is_eager) run_until(stream.end());
}

cudaError_t add_node(Stream& stream, std::function<void(Stream&)> node) {
  if (!stream.capture->is_valid) return cudaErrorStreamCaptureInvalidated;
  stream.capture->graph.push_back(std::move(node));
  ++stream.progress[&stream];
  return cudaSuccess;
}

}  // namespace

bool Point::reached() const { return stream->finished >= count; }

Stream& stream_of(int device, cudaStream_t given) {
  const auto handle =
      reinterpret_cast<uintptr_t>(given) == kLegacyHandle ? 0 : reinterpret_cast<uintptr_t>(given);
  const auto kind = handle == 0                  ? Stream::kLegacy
                    : handle == kPerThreadHandle ? Stream::kPerThread
                                                 : Stream::kNonBlocking;
  const std::thread::id owner = kind == Stream::kPerThread ? std::this_thread::get_id() : std::thread::id();
  return streams.try_emplace({device, handle, owner}, Stream{device, handle, kind}).first->second;
}

cudaError_t submit(Stream& stream, std::function<void()> run) {
  if (stream.capture) return add_node(stream, [run](Stream& replaying) { submit(replaying, run); });
  enqueue(stream, std::move(run), {}, true);
  return cudaSuccess;
}

void run_until(Point point) {
  while (!point.reached()) {
    const std::vector<Point>& after = point.stream->backlog.front().after;
    const auto unmet = std::find_if(after.begin(), after.end(), [](Point other) { return !other.reached(); });
    unmet == after.end() ? run_first(latest_ready(*point.stream)) : run_until(*unmet);
  }
}

void run_everything(int device) {
  for (const auto& [key, stream] : streams)
    host_waits_until(stream.device == device ? stream.busy_until_ns : 0);
  for (Stream* stream : std::set(busy)) {
    if (stream->device == device) run_until(stream->end());
  }
}

bool spoil_captures() {
  for (const std::shared_ptr<Capture>& capture : captures) capture->is_valid = false;
  return !captures.empty();
}

bool spoil_captures_unless_relaxed() {
  return capture_mode() != cudaStreamCaptureModeRelaxed && spoil_captures();
}

cudaStreamCaptureMode& capture_mode() {
  thread_local cudaStreamCaptureMode mode = cudaStreamCaptureModeGlobal;
  return mode;
}

cudaError_t begin_capture(Stream& stream) {
  if (stream.capture || stream.kind == Stream::kLegacy) return cudaErrorStreamCaptureUnsupported;
  captures.push_back(stream.capture = std::make_shared<Capture>(Capture{&stream}));
  return cudaSuccess;
}

cudaError_t end_capture(Stream& origin, Graph& graph) {
  const std::shared_ptr<Capture> capture = origin.capture;
  if (!capture || capture->origin != &origin) return cudaErrorInvalidValue;
  captures.erase(std::find(captures.begin(), captures.end(), capture));
  Progress joined = origin.progress;
  bool all_joined = true;
  for (auto& [key, stream] : streams) {
    if (stream.capture != capture) continue;
    all_joined &= joined[&stream] == stream.progress[&stream];
    stream.capture = nullptr;
    stream.progress.clear();
  }
  graph = std::move(capture->graph);
  return !capture->is_valid ? cudaErrorStreamCaptureInvalidated
         : all_joined       ? cudaSuccess
                            : cudaErrorStreamCaptureUnjoined;
}

}  // namespace emulator

cudaError_t EmulatedEvent::record(emulator::Stream& in, bool is_external) {
  if (in.device != device) return cudaErrorInvalidResourceHandle;
  stream = in.handle;
  node.reset();
  if (in.capture && is_external)
    return emulator::add_node(in, [this](emulator::Stream& replaying) { record(replaying, false); });
  if (in.capture) {
    node = Node{in.capture, in.progress};
    return cudaSuccess;
  }
  if (is_external) return cudaErrorInvalidValue;
  const auto nanoseconds = std::make_shared<long long>(emulator::speeds() ? in.occupy(0) : 0);
  emulator::enqueue(in, [nanoseconds] { *nanoseconds ? void() : void(*nanoseconds = clock64()); }, {}, false);
  last = Record{in.end(), nanoseconds};
  return cudaSuccess;
}

// Waiting for a node of a graph draws a stream into the capture.
cudaError_t EmulatedEvent::hold_up(emulator::Stream& waiting) {
  const std::shared_ptr<emulator::Capture> capture = node ? node->capture.lock() : nullptr;
  if (node && !capture) return cudaErrorInvalidValue;
  if (waiting.capture && waiting.capture != capture && (node || last)) {
    waiting.capture->is_valid = false;
    return cudaErrorStreamCaptureIsolation;
  }
  if (capture && waiting.kind == emulator::Stream::kLegacy) {
    capture->is_valid = false;
    return cudaErrorStreamCaptureUnsupported;
  }
  if (capture) {
    waiting.capture = capture;
    for (const auto& [other, count] : node->progress)
      waiting.progress[other] = std::max(waiting.progress[other], count);
  } else if (last) {
    emulator::enqueue(waiting, nullptr, {last->point}, false);
    if (emulator::speeds())
      waiting.busy_until_ns = std::max<int64_t>(waiting.busy_until_ns, *last->nanoseconds);
  }
  return cudaSuccess;
}
