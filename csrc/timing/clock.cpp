#include "timing/clock.h"

#include <pthread.h>

#include <atomic>

namespace stepkit::timing {
namespace {

// CUDA gives intervals as float32 milliseconds. Up to this length they are exact to 10 ns.
constexpr double kAnchorLifeMs = 100;
// Only a stream that is stuck gets this far behind.
constexpr size_t kMostUnread = 1 << 16;

std::atomic<int> forks = 0;
[[maybe_unused]] const int fork_handler = pthread_atfork(nullptr, nullptr, [] { ++forks; });

}  // namespace

int thread_number() {
  static std::atomic<int> count = 0;
  thread_local const int number = count++;
  return number;
}

int count_forks() { return forks; }

// A forked child, such as a data loader's worker, cannot use its parent's GPU.
bool Clock::cut_off_by_fork() const { return forks_at_first_event_ >= 0 && forks_at_first_event_ != forks; }

StampRef Clock::now(cuda::Queue queue) {
  const auto stamp = std::make_shared<Stamp>();
  stamp->host_ms =
      std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - created_).count();
  if (queue.device == kCpu || cut_off_by_fork()) return stamp;
  forks_at_first_event_ = forks;
  stamp->queue = queue;
  stamp->valid = unread_.size() < kMostUnread && stamp->event.record_unless_capturing(queue);
  if (stamp->valid) {
    stamp->read = false;
    unread_.push_back(stamp);
  }
  return stamp;
}

void Clock::poll() {
  if (cut_off_by_fork()) {
    for (const auto& stamp : unread_) stamp->read = true, stamp->valid = false;
    unread_.clear();
  }
  while (!unread_.empty()) {
    const Device device = unread_.front()->queue.device;
    const cuda::EventReader reader(device);
    StampRef& anchor = anchors_[device];
    for (; !unread_.empty() && unread_.front()->queue.device == device; unread_.pop_front()) {
      Stamp& stamp = *unread_.front();
      const std::optional<double> ms = reader.ms_between(anchor ? anchor->event : stamp.event, stamp.event);
      if (!ms) return;
      stamp.device_ms = anchor ? anchor->device_ms + *ms : 0;
      stamp.read = true;
      if (!anchor || *ms > kAnchorLifeMs) anchor = unread_.front();
    }
  }
}

}  // namespace stepkit::timing
