// Streams, events and graph capture. The caller holds the emulator's lock.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <deque>
#include <map>
#include <optional>
#include <vector>

#include "clock.h"

namespace emulator {

struct Stream;

// The end of the first `count` pieces of work that a stream was given.
struct Point {
  Stream* stream;
  uint64_t count;

  bool reached() const;
};

struct Work {
  std::function<void()> run;
  std::vector<Point> after;
  uint64_t serial;  // in the order of submission, over all streams
  bool takes_slot;  // of the launch queue
};

// Queues a graph's work in a stream.
using Graph = std::vector<std::function<void(Stream&)>>;

struct Capture {
  Stream* origin;
  Graph graph{};
  bool is_valid = true;
};

// How many pieces of work in each captured stream come before something.
using Progress = std::map<const Stream*, size_t>;

struct Stream {
  enum Kind { kNonBlocking, kLegacy, kPerThread };
  int device;
  uintptr_t handle;
  Kind kind;
  bool is_eager = false;  // its work runs at once, because the host stands in for the kernels that follow it
  std::deque<Work> backlog{};
  uint64_t finished = 0;
  size_t slots_taken = 0;
  std::shared_ptr<Capture> capture{};
  Progress progress{};
  int64_t busy_until_ns = 0;  // by the model of time; see clock.h

  Point end() { return {this, finished + backlog.size()}; }
  // By the model of time: queues work of this length, and returns when that ends.
  int64_t occupy(double ns) {
    return busy_until_ns = std::max(busy_until_ns, host_ns()) + static_cast<int64_t>(ns);
  }
};

// A stream is made when its handle is first seen.
Stream& stream_of(int device, cudaStream_t handle);
// Queues `run`, or during capture adds it to the graph.
cudaError_t submit(Stream& stream, std::function<void()> run);
void run_until(Point point);
void run_everything(int device);

// For a call that CUDA forbids during any capture. Returns whether there is one, and spoils it.
bool spoil_captures();
// For a call that CUDA counts as unsafe: the same, unless the thread's capture mode is relaxed.
bool spoil_captures_unless_relaxed();
cudaStreamCaptureMode& capture_mode();
cudaError_t begin_capture(Stream& stream);
cudaError_t end_capture(Stream& stream, Graph& graph);

}  // namespace emulator

struct EmulatedEvent {
  struct Record {
    emulator::Point point;
    std::shared_ptr<long long> nanoseconds;

    bool is_done() const {
      if (!emulator::speeds()) return point.reached();
      return *nanoseconds <= emulator::host_ns() && (emulator::run_until(point), true);
    }
  };
  // What a plain record during capture leaves: a place in the graph, and no moment.
  struct Node {
    std::weak_ptr<emulator::Capture> capture;
    emulator::Progress progress;
  };

  int device;
  bool is_timed;
  uintptr_t stream = 0;  // for the journal
  std::optional<Record> last{};
  std::optional<Node> node{};

  cudaError_t record(emulator::Stream& in, bool is_external);
  cudaError_t hold_up(emulator::Stream& waiting);
};
