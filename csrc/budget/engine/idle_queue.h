#pragma once

#include <map>

#include "budget/engine/client.h"

namespace stepkit::budget {

// The time of a buffer's last use, and the buffer's id.
using Age = std::pair<int64_t, Id>;

// The resident buffers that are not in use, least recently used first. Its head is the oldest few, whose
// copies to the host have been started ahead of their eviction.
class IdleQueue {
 public:
  using Sizes = std::map<Age, Bytes>;

  void insert(Age age, Bytes bytes) {
    if (sizes_.emplace(age, bytes).second && age <= head_end_) head_bytes_ += bytes;
  }
  void erase(Age age) {
    if (const auto found = sizes_.extract(age); found && age <= head_end_) head_bytes_ -= found.mapped();
  }
  const Sizes& all() const { return sizes_; }

  Bytes head_bytes() const { return head_bytes_; }
  std::optional<Id> next_after_head() const {
    const auto next = sizes_.upper_bound(head_end_);
    return next == sizes_.end() ? std::nullopt : std::optional(next->first.second);
  }
  // Adds the buffer that `next_after_head` returns to the head.
  void extend_head() {
    const auto& [age, bytes] = *sizes_.upper_bound(head_end_);
    head_end_ = age;
    head_bytes_ += bytes;
  }
  void clear_head() { head_end_ = kBeforeAll, head_bytes_ = 0; }

 private:
  static constexpr Age kBeforeAll{-1, 0};
  Sizes sizes_;
  Age head_end_ = kBeforeAll;
  Bytes head_bytes_ = 0;
};

}  // namespace stepkit::budget
