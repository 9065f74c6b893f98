// Keeps a front end's buffers within a budget. Plans only make it faster: on-demand eviction and fetching
// keep the budget and the contents right whatever the program does. One thread at a time may call it.
#pragma once

#include "swap/engine/advice.h"
#include "swap/engine/store.h"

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

  Engine(Client& client, Device device, Limits limits, Bytes host_budget);

  void add(Id buffer, Bytes bytes, Origin origin);
  void remove(Id buffer);
  // Makes the buffers resident and ready in the current stream. They stay so while the program holds them.
  void use(const std::vector<Use>& uses, Occasion occasion);

  // A step is recorded, and follows the plan of an earlier one that began the same way.
  void begin_step();
  void end_step(bool succeeded);
  bool in_step() const { return recording_ != nullptr; }
  // The last step that ended, if any.
  std::shared_ptr<Recording> last_recording() const { return last_; }
  Summary summarise();

  // Brings everything back for good.
  void close();
  bool has_tier() const { return store_.has_tier(); }
  std::optional<Stream> home_of(Id buffer);

 private:
  struct Borrowed {
    Id id;
    Bytes bytes;
    Stream home;
  };

  void admit(Id buffer, Bytes bytes, Stream home, bool resident);
  void number(const Buffer& buffer);
  void run_op(const std::vector<Use>& uses, Occasion occasion);
  void let_go();
  void count_other_bytes();
  void close_op();
  uint64_t sign(const std::vector<Use>& uses) const;
  void record(Recording::Entry entry);

  Bytes in_use_bytes() const;
  Bytes headroom(size_t op) const;
  bool has_room(Bytes bytes) const { return store_.resident_bytes() + other_ + bytes <= limits_.budget; }
  bool release_advised(Bytes bytes);
  bool make_room(Bytes bytes);
  void demand_room(Bytes bytes);
  void start_advised_copies();
  void prefetch_advised(Bytes reserve);
  bool may_prefetch(const Buffer& buffer) const;
  void guess(Occasion occasion, Bytes reserve);
  [[noreturn]] void refuse(Bytes needed, const std::string& cause) const;

  Client& client_;
  Device device_;
  Limits limits_;
  Bytes host_budget_;
  Store store_;
  Playbook playbook_;
  Advice advice_;
  std::set<Id> admitted_;  // in the order they were added
  std::vector<Borrowed> borrowed_;
  std::vector<Buffer*> in_use_;
  bool closed_ = false;
  bool strict_ = false;     // an unmet budget is an error
  bool pressured_ = false;  // this step has had to evict on demand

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
