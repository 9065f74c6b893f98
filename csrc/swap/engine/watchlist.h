#pragma once

#include <algorithm>
#include <set>
#include <unordered_set>

#include "swap/engine/client.h"

namespace stepkit::swap {

// Buffers that the program holds. It never says when it lets go, so they are polled, and it may hold
// thousands. The largest few are polled every time, and the rest in turn.
class Watchlist {
 public:
  struct Item {
    Id id;
    Bytes bytes;
  };

  void add(Id id, Bytes bytes) {
    if (members_.insert(id).second || rest_.erase(id)) close_.push_back({id, bytes});
  }

  void remove(Id id) {
    if (!members_.erase(id) || rest_.erase(id)) return;
    close_.erase(
        std::find_if(close_.begin(), close_.end(), [id](const Item& item) { return item.id == id; }));
  }

  // Takes `is_free` buffers off the list, and returns them.
  template <class IsFree>
  std::vector<Id> poll(IsFree is_free, bool everything = false) {
    std::vector<Id> freed;
    for (const Item& item : close_) {
      if (is_free(item.id)) freed.push_back(item.id);
    }
    // Buffers are often let go of together, so only those still held count towards the turn.
    size_t turn = everything ? SIZE_MAX : kTurn;
    for (size_t left = rest_.size(); left > 0 && turn > 0; --left) {
      const auto next = rest_.upper_bound(cursor_);
      cursor_ = next == rest_.end() ? *rest_.begin() : *next;
      is_free(cursor_) ? freed.push_back(cursor_) : static_cast<void>(--turn);
    }
    for (const Id id : freed) members_.erase(id), rest_.erase(id);
    drop_close([&](const Item& item) { return !members_.count(item.id); });
    if (close_.size() > kMostClose) {
      std::vector<Item> by_size = close_;
      std::stable_sort(by_size.begin(), by_size.end(), [](auto& a, auto& b) { return a.bytes < b.bytes; });
      for (size_t i = 0; i < by_size.size() - kMostClose; ++i) rest_.insert(by_size[i].id);
      drop_close([&](const Item& item) { return rest_.count(item.id); });
    }
    return freed;
  }

  // The largest few, and all that were added since the last poll.
  const std::vector<Item>& close() const { return close_; }

 private:
  static constexpr size_t kMostClose = 64;
  static constexpr size_t kTurn = 8;

  template <class Condition>
  void drop_close(Condition condition) {
    close_.erase(std::remove_if(close_.begin(), close_.end(), condition), close_.end());
  }

  std::unordered_set<Id> members_;
  std::vector<Item> close_;
  std::set<Id> rest_;
  Id cursor_ = -1;
};

}  // namespace stepkit::swap
