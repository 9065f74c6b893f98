#pragma once

#include <algorithm>
#include <set>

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
    const auto is_it = [id](const Item& item) { return item.id == id; };
    if (rest_.erase(id) || std::none_of(close_.begin(), close_.end(), is_it)) close_.push_back({id, bytes});
  }

  void remove(Id id) {
    const auto found =
        std::find_if(close_.begin(), close_.end(), [id](const Item& item) { return item.id == id; });
    found == close_.end() ? static_cast<void>(rest_.erase(id)) : static_cast<void>(close_.erase(found));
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
    for (const Id id : freed) remove(id);
    while (close_.size() > kMostClose) {
      const auto by_size = [](const Item& a, const Item& b) { return a.bytes < b.bytes; };
      const auto smallest = std::min_element(close_.begin(), close_.end(), by_size);
      rest_.insert(smallest->id);
      close_.erase(smallest);
    }
    return freed;
  }

  // The largest few, and all that were added since the last poll.
  const std::vector<Item>& close() const { return close_; }

 private:
  static constexpr size_t kMostClose = 64;
  static constexpr size_t kTurn = 8;

  std::vector<Item> close_;
  std::set<Id> rest_;
  Id cursor_ = -1;
};

}  // namespace stepkit::swap
