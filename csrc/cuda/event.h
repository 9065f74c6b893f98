#pragma once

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
  bool done() const;
  void wait() const;
  // Makes later work in a stream of the same device wait.
  void hold_up(Stream stream) const;
  // Both events are done.
  double ms_since(const Event& start) const;

 private:
  void* handle_ = nullptr;
  Device device_ = kCpu;
  bool captured_ = false;
};

}  // namespace stepkit::cuda
