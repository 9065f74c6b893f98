#pragma once

#include <memory>
#include <optional>
#include <utility>

#include "cuda/device.h"

namespace stepkit::cuda {

// A timing event, taken from a pool when it is first recorded.
class Event {
 public:
  Event() = default;
  Event(Event&& other) noexcept { *this = std::move(other); }
  Event& operator=(Event&& other) noexcept {
    std::swap(handle_, other.handle_);
    std::swap(device_, other.device_);
    std::swap(captured_, other.captured_);
    return *this;
  }
  ~Event();

  // During graph capture this adds a node that records the event on every replay.
  void record(Queue queue);
  // Returns whether it did.
  bool record_unless_capturing(Queue queue);
  bool done() const;
  void wait() const;
  // Makes later work in a stream of the same device wait.
  void hold_up(Stream stream) const;
  // Both events are done.
  double ms_since(const Event& start) const;

 private:
  friend class EventReader;
  bool record(Queue queue, bool even_if_capturing);

  void* handle_ = nullptr;
  Device device_ = kCpu;
  bool captured_ = false;
};

// Reads many events of one device. It is safe while any thread is capturing a graph.
class EventReader {
 public:
  explicit EventReader(Device device);
  ~EventReader();
  // Nothing, if the GPU has yet to reach either event.
  std::optional<double> ms_between(const Event& start, const Event& end) const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace stepkit::cuda
