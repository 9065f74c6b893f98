// Keeps a front end's buffers within a budget. Plans only make it faster: on-demand eviction and fetching
// keep the budget and the contents right whatever the program does. One thread at a time may call it.
#pragma once

#include "swap/engine/advice.h"
#include "swap/engine/ceiling.h"
#include "swap/engine/store.h"
#include "swap/engine/watchlist.h"

namespace stepkit::swap {

struct Use {
  Id buffer;
  bool writes;
};

struct Summary {
  std::shared_ptr<Recording> recording;  // measured
  std::shared_ptr<const Forecast> forecast;
  Link link;
  Bytes host_bytes;
};

class Engine {
 public:
  enum class Origin {
    kBlank,     // has no memory until its first use
    kResident,  // has memory now
    kBorrowed,  // has memory, but stays outside the budget until the program lets go of it
  };

  enum class Ending { kSuccess, kFailure, kOutOfMemory };

  Engine(Client& client, Device device, Limits limits, Bytes host_budget);

  void add(Id buffer, Bytes bytes, Origin origin);
  void remove(Id buffer);
  // Makes the buffers resident and ready in the current stream. They stay so while the program holds them.
  // Room is made for `coming` bytes more.
  void use(const std::vector<Use>& uses, Occasion occasion, Bytes coming = 0);

  // State is resident, unless its contents are `on_host`. If the program holds it at home, it is used there.
  // Its homes start `skew` bytes past an aligned address.
  void add_state(Id buffer, Bytes bytes, Bytes skew, Address on_host);
  // Uses state, and keeps it resident until the next call of `pin`, `unpin` or `settle`.
  void pin(const std::vector<Use>& uses, Occasion occasion);
  void unpin() { pinned_.clear(); }
  // Ends all copies of state, so that the program can write to it in any way, except to what was only read.
  void settle();
  // For state that the program is about to take views of, which would hold it on the device.
  void prepare_views(const std::vector<Use>& uses);
  // Counts memory that the current op made, where no allocator does.
  void note_growth(Bytes bytes);

  // A step is recorded, and follows the plan of an earlier one that began the same way.
  void begin_step();
  // `request` is the size of the allocation that ran out of memory, where that is known.
  void end_step(Ending ending, Bytes request = 0);
  bool in_step() const { return recording_ != nullptr; }
  // The last step that ended, if any.
  std::shared_ptr<Recording> last_recording() const { return last_; }
  Summary summarise();

  // Brings everything back for good. Returns the bytes of state that the device had no room for.
  Bytes close();
  bool has_tier() const { return store_.host().tier(); }
  std::optional<Stream> home_of(Id buffer);

 private:
  struct Borrowed {
    Bytes bytes;
    Stream home;
  };

  void admit(Id buffer, Bytes bytes, Stream home, bool resident);
  void number(const Buffer& buffer);
  void admit_borrowed(const std::vector<Use>& uses, std::vector<Use> own, Occasion occasion);
  void run_op(const std::vector<Use>& uses, Occasion occasion, Bytes coming = 0);
  bool is_held(Id buffer);
  void begin_uses(const std::vector<Use>& uses);
  void let_go();
  void let_go_of_all_but(const std::vector<Use>& uses);
  void require_fit(const std::vector<Use>& uses);
  void count_other_bytes();
  // Returns an error if the op proved that its step cannot keep the budget.
  std::optional<BudgetError> close_op();
  uint64_t sign(const std::vector<Use>& uses) const;
  void record(Recording::Entry entry);

  Bytes headroom(size_t op, uint64_t signature) const;
  Bytes level() const { return store_.resident_bytes() + other_; }
  bool has_room(Bytes bytes) const { return level() + bytes <= ceiling_.bytes(); }
  bool release_advised(Bytes bytes);
  bool make_room(Bytes bytes);
  void demand_room(Bytes bytes, const std::vector<Use>& uses);
  void demand(Buffer& buffer, const std::vector<Use>& uses);
  void start_advised_copies();
  void prefetch_advised(Bytes reserve);
  bool may_prefetch(const Buffer& buffer) const;
  void guess(Occasion occasion, Bytes reserve);
  BudgetError refusal(Bytes needed, const std::string& cause) const;
  std::string host_shortage() const;

  bool can_leave(Buffer& buffer);
  void evict(Buffer& buffer);
  void distrust_state();
  void send_state_home();

  Client& client_;
  Device device_;
  Limits limits_;
  Ceiling ceiling_;
  Store store_;
  Playbook playbook_;
  Advice advice_;
  std::set<Id> admitted_;  // in the order they were added
  std::unordered_map<Id, Borrowed> borrowed_;
  Watchlist lent_;  // the borrowed ones
  Watchlist in_use_;
  std::set<Id> pinned_;
  bool closed_ = false;
  bool strict_ = false;                 // an unmet budget is an error
  bool pressured_ = false;              // this step has had to make room
  bool ran_out_ = false;                // of the device's memory, since the last step that succeeded
  std::optional<BudgetError> overrun_;  // of the last step's end, for the next to throw

  std::optional<Usage> usage_;
  Bytes other_ = 0;
  Bytes most_growth_ = 0;

  std::shared_ptr<Recording> recording_;
  bool op_is_open_ = false;
  std::vector<Id> ids_;
  std::unordered_map<Id, int> numbers_;
  std::shared_ptr<Recording> last_;
  std::shared_ptr<Play> last_play_;
};

}  // namespace stepkit::swap
