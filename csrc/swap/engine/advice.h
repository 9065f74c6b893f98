#pragma once

#include <deque>
#include <set>
#include <unordered_map>

#include "swap/engine/playbook.h"

namespace stepkit::swap {

// A plan's actions so far, as wishes about live buffers. A wish stands until it is granted, the buffer is
// used or the plan changes its mind, so the engine can be late, or decline, without losing its place.
class Advice {
 public:
  using Kind = Action::Kind;

  // Takes the actions up to `op`. `ids` are the step's buffers by number, `inherited` of them from before it.
  void follow(std::shared_ptr<Play> play, int op, const std::vector<Id>& ids, int inherited,
              const std::set<Id>& state);
  void clear() { *this = {}; }

  const std::shared_ptr<Play>& play() const { return play_; }
  // Whether the last `follow` took up another play.
  bool is_new() const { return is_new_; }
  // The oldest wish of a kind.
  std::optional<Id> next(Kind kind);
  void drop(Kind kind, Id buffer) { wishes_[kind].erase(buffer); }
  // For a buffer that is being used.
  void drop(Id buffer) { drop(Action::kRelease, buffer), drop(Action::kCopyIn, buffer); }
  // Of state that the step found.
  bool ever_releases(Id buffer) const { return released_.count(buffer); }
  bool keeps(Id buffer) const { return kept_.count(buffer); }

 private:
  void begin(const std::vector<Id>& ids, int inherited, const std::set<Id>& state);
  void wish(Kind kind, Id buffer);

  std::shared_ptr<Play> play_;
  bool is_new_ = false;
  size_t cursor_ = 0;
  std::unordered_map<Id, size_t> wishes_[3];  // by kind: the serial number of each buffer's standing wish
  std::deque<std::pair<Id, size_t>> queues_[3];
  size_t serial_ = 0;
  std::set<Id> released_;
  std::set<Id> kept_;  // resident throughout
};

}  // namespace stepkit::swap
