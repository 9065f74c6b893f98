#pragma once

#include "budget/engine/poll_list.h"
#include "budget/engine/store.h"

namespace stepkit::budget {

// The buffers that are in use. A use lasts while the program refers to the buffer, or has locked it.
class UseTracker {
 public:
  UseTracker(Client& client, Store& store) : client_(client), store_(store) {}

  void begin(const std::vector<Use>& uses) {
    for (const Use& use : uses) {
      Buffer& buffer = store_.at(use.buffer);
      in_use.add(buffer.id, buffer.bytes);
      store_.begin_use(buffer, use.writes);
    }
  }

  // Polls some of the buffers, and ends the uses that are over.
  void end_finished() {
    const auto is_free = [this](Id id) { return !store_.at(id).resident || !is_held(id); };
    for (const Id id : in_use.poll(is_free)) store_.end_use(store_.at(id));
  }

  // Like `end_finished`, but polls every buffer except `uses`. That is worth its cost before a refusal.
  void end_all_finished_but(const std::vector<Use>& uses) {
    const auto is_free = [&](Id id) { return !includes(uses, id) && !is_held(id); };
    for (const Id id : in_use.poll(is_free, true)) store_.end_use(store_.at(id));
    begin(uses);
  }

  // Returns false if the program refers to the buffer.
  bool end_if_finished(Buffer& buffer) {
    if (is_held(buffer.id)) return false;
    if (buffer.in_use) in_use.remove(buffer.id), store_.end_use(buffer);
    return true;
  }

  // Lists or ends the uses that began while following, when `in_use` is not kept up to date.
  void poll_all() {
    for (const Id id : store_.ids()) {
      if (Buffer& buffer = store_.at(id); buffer.in_use && !end_if_finished(buffer))
        in_use.add(id, buffer.bytes);
    }
  }

  PollList in_use;
  std::set<Id> locked;

 private:
  bool is_held(Id id) { return locked.count(id) || client_.is_held(id, false); }

  Client& client_;
  Store& store_;
};

}  // namespace stepkit::budget
