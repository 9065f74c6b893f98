#pragma once

#include <algorithm>
#include <set>
#include <unordered_set>

#include "budget/engine/client.h"

namespace stepkit::budget {

// Buffers that the program refers to. Nothing reports when a reference ends, so they are polled, and there
// may be thousands. The largest few are polled every time, and the rest in turn.
class PollList {
 public:
  struct Item {
    Id id;
    Bytes bytes;
  };

  void add(Id id, Bytes bytes) {
    if (members_.insert(id).second || rest_.erase(id)) largest_.push_back({id, bytes});
  }

  void remove(Id id) {
    if (!members_.erase(id) || rest_.erase(id)) return;
    largest_.erase(
        std::find_if(largest_.begin(), largest_.end(), [id](const Item& item) { return item.id == id; }));
  }

  // Takes `is_free` buffers off the list, and returns them.
  template <class IsFree>
  std::vector<Id> poll(IsFree is_free, bool everything = false) {
    std::vector<Id> freed;
    for (const Item& item : largest_) {
      if (is_free(item.id)) freed.push_back(item.id);
    }
    // Buffers often become free together, so only those that are still held count towards the quota.
    size_t quota = everything ? SIZE_MAX : kRestPerPoll;
    for (size_t left = rest_.size(); left > 0 && quota > 0; --left) {
      const auto next = rest_.upper_bound(cursor_);
      cursor_ = next == rest_.end() ? *rest_.begin() : *next;
      is_free(cursor_) ? freed.push_back(cursor_) : static_cast<void>(--quota);
    }
    for (const Id id : freed) members_.erase(id), rest_.erase(id);
    drop_largest([&](const Item& item) { return !members_.count(item.id); });
    if (largest_.size() > kMostLargest) {
      std::vector<Item> by_size = largest_;
      std::stable_sort(by_size.begin(), by_size.end(), [](auto& a, auto& b) { return a.bytes < b.bytes; });
      for (size_t i = 0; i < by_size.size() - kMostLargest; ++i) rest_.insert(by_size[i].id);
      drop_largest([&](const Item& item) { return rest_.count(item.id); });
    }
    return freed;
  }

  // The largest few, and all that were added since the last poll.
  const std::vector<Item>& largest() const { return largest_; }

 private:
  static constexpr size_t kMostLargest = 64;
  static constexpr size_t kRestPerPoll = 8;

  template <class Condition>
  void drop_largest(Condition condition) {
    largest_.erase(std::remove_if(largest_.begin(), largest_.end(), condition), largest_.end());
  }

  std::unordered_set<Id> members_;
  std::vector<Item> largest_;
  std::set<Id> rest_;
  Id cursor_ = -1;
};

}  // namespace stepkit::budget
