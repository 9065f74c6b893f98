// Tells which of this process's forks still have a process that may use the memory that it inherited.
//
// At each fork the child inherits a writable mapping of an empty *marker* file, and hands it on to its own
// children. The system refuses to seal that file against writes until all of them have exited or called exec.
#pragma once

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>
#include <map>

namespace stepkit::memory {

// Not thread-safe. Forks are numbered from 0.
class ForkedChildren {
 public:
  // The number of the next fork.
  int64_t next() const { return next_; }
  // Whether a fork from `first` up to before `end` may have a living process, as of the last `forget_ended`.
  bool any_between(int64_t first, int64_t end) const {
    return markers_.lower_bound(first) != markers_.lower_bound(end);
  }
  // Returns whether any fork's processes have ended since the last call.
  bool forget_ended() {
    const size_t before = markers_.size();
    for (auto at = markers_.begin(); at != markers_.end();)
      at = seal(at->second) ? (close(at->second), markers_.erase(at)) : std::next(at);
    return markers_.size() < before;
  }

  // A fork that gets no working marker counts as living for good.
  void before_fork() {
    int marker = memfd_create("stepkit-fork", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    mapping_ = mmap(nullptr, 1, PROT_READ | PROT_WRITE, MAP_SHARED, marker, 0);
    if (marker >= 0 && seal(marker)) close(marker), marker = -1;
    markers_[next_++] = marker;
  }
  void after_fork(bool is_child) {
    if (!is_child && mapping_ != MAP_FAILED) munmap(mapping_, 1);
    mapping_ = MAP_FAILED;
    if (!is_child) return;
    for (const auto& [number, marker] : markers_) close(marker);
    markers_.clear();
  }

 private:
  static bool seal(int marker) { return marker >= 0 && fcntl(marker, F_ADD_SEALS, F_SEAL_WRITE) == 0; }

  std::map<int64_t, int> markers_;  // descriptors, by the fork's number
  int64_t next_ = 0;
  void* mapping_ = MAP_FAILED;
};

}  // namespace stepkit::memory
