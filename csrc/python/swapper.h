// The swap engine, over memory that Python objects own. All bookkeeping is in C++, where Ctrl-C cannot stop
// it halfway.
#pragma once

#include <mutex>
#include <thread>

#include "budget/engine/engine.h"
#include "memory/allocator.h"
#include "python/ledger.h"
#include "timing/clock.h"

namespace stepkit::python {

class Swapper;
struct Handle;

// The front end's record of one buffer. For these methods, see budget::Client.
struct Slot {
  virtual ~Slot() = default;
  // Takes device memory from the backend's `allocate`. It is `misalignment` bytes larger than the buffer.
  virtual void receive(py::object memory) = 0;
  virtual void free() = 0;
  virtual std::pair<Address, budget::Bytes> locate() = 0;
  virtual bool is_held(bool exactly) = 0;
  virtual bool repoint(const budget::HostBlock&, budget::Bytes, const budget::Client::Copying&) {
    return false;
  }
  virtual bool is_left_to_replays() { return false; }
  virtual bool prepare_discard() { return false; }
  virtual bool is_frozen() { return false; }
  virtual void watch_frozen() {}
  virtual bool may_have_changed() { return true; }

  budget::Id id = 0;
  std::weak_ptr<Handle> handle;
  budget::Bytes misalignment = 0;
};

// A buffer lives as long as its handle.
struct Handle {
  Handle(std::shared_ptr<Swapper> owner, Slot& own) : swapper(std::move(owner)), slot(own) {}
  ~Handle() { free(); }
  void free();

  std::shared_ptr<Swapper> swapper;  // null once it has been freed
  Slot& slot;
};
using HandleRef = std::shared_ptr<Handle>;

class Swapper : public budget::Client, public std::enable_shared_from_this<Swapper> {
 public:
  // `backend` is a stepkit.swap._swapping.Backend. `host_room` is None, or gives the bytes that the host can
  // spare. `explain` is None, or does what Client::explain does.
  Swapper(const py::object& backend, Device device, budget::Bytes budget, budget::Bytes prefetch,
          budget::Bytes host_budget, std::string spill_dir, py::object host_room, py::object explain,
          bool may_recompute, bool may_swap);
  ~Swapper() override;

  // The engine, for one thread at a time. Its mutex is taken with the GIL, which is released during waits. A
  // passive step first becomes active, unless the mode is kStayingPassive.
  class Exclusive {
   public:
    enum Mode { kActive, kStayingPassive };
    explicit Exclusive(Swapper& swapper, Mode mode = kActive);
    Exclusive(const Exclusive&) = delete;
    ~Exclusive();
    budget::Engine* operator->() const { return swapper_.engine_.get(); }

   private:
    Swapper& swapper_;
  };
  const budget::Engine& engine() const { return *engine_; }

  // As Engine::sample. If that returns false, the step is active afterwards.
  bool sample(uint64_t details);

  // The caller then adds the buffer to the engine.
  HandleRef add_slot(std::unique_ptr<Slot> slot);
  // The handles of all buffers, oldest first, without those that are about to be removed.
  std::vector<HandleRef> handles() const;
  Slot* find_slot(budget::Id id) const { return slots_.count(id) ? slots_.at(id).get() : nullptr; }
  // Handles die on any thread, and in the garbage collector in the middle of a call, so this may only queue.
  void remove(budget::Id id);
  // Whether the current stream differs from the one that allocated the buffer.
  bool is_in_other_stream(budget::Id id);
  // Whether this is a forked child, which has the parent's spill file, but not its threads or streams.
  bool is_inherited() const { return tier_forks_ && *tier_forks_ != timing::count_forks(); }

  // If true, any Python code that is running is a callback of the engine, or a signal handler or finalizer
  // that has interrupted such a callback.
  bool is_entered_by_this_thread() const { return owner_ == std::this_thread::get_id(); }

  void while_waiting(const std::function<void()>& wait) override;
  budget::Stream stream() override;
  const Device device;
  const py::object allocate_memory, locate_memory, out_of_memory;
  std::function<budget::Temporaries(budget::Bytes, budget::Bytes)> find_temporaries;  // may be empty
  std::function<bool()> is_state_in_use_elsewhere;                                    // may be empty
  std::function<void()> become_active;  // set by a front end that samples; must call Engine::end_passive
  Ledger unmanaged;                     // memory outside any buffer; its account is its budget::Kind

 private:
  void remove_queued() noexcept;
  std::unique_ptr<budget::Tier> open_tier() override;
  bool allocate(budget::Id id, budget::Bytes bytes, bool optional) override;
  void free(budget::Id id) override;
  std::pair<Address, budget::Bytes> locate(budget::Id id) override { return slots_.at(id)->locate(); }
  bool is_held(budget::Id id, bool exactly) override { return slots_.at(id)->is_held(exactly); }
  bool repoint(budget::Id id, const budget::HostBlock& block, budget::Bytes bytes,
               const Copying& copy) override {
    return slots_.at(id)->repoint(block, bytes, copy);
  }
  std::optional<budget::Usage> usage() override;
  std::optional<budget::Bytes> take_peak() override;
  void limit_spare(std::optional<budget::Bytes> bytes) override;
  budget::ByKind unmanaged_bytes() override;
  bool is_left_to_replays(budget::Id id) override { return slots_.at(id)->is_left_to_replays(); }
  bool prepare_discard(budget::Id id) override { return slots_.at(id)->prepare_discard(); }
  budget::Temporaries temporaries(budget::Bytes at_start, budget::Bytes at_peak) override {
    return find_temporaries ? find_temporaries(at_start, at_peak) : nullptr;
  }
  bool may_others_write_state() override { return is_state_in_use_elsewhere && is_state_in_use_elsewhere(); }
  bool is_frozen(budget::Id id) override { return find_slot(id) && find_slot(id)->is_frozen(); }
  void watch_frozen(budget::Id id) override { slots_.at(id)->watch_frozen(); }
  bool may_have_changed(budget::Id id) override { return slots_.at(id)->may_have_changed(); }
  std::string explain(budget::Bytes needed, bool op_has_ended) override;
  budget::Bytes host_room() override;

  const py::object ask_stream_, ask_usage_, host_room_, explain_;
  const std::shared_ptr<memory::TensorCounter> counter_;  // null unless stepkit's allocator counts for it
  const std::string spill_dir_;
  std::unordered_map<budget::Id, std::unique_ptr<Slot>> slots_;
  budget::Id next_id_ = 0;
  std::vector<budget::Id> queued_removals_;
  budget::Id being_removed_ = -1;
  // Cached answers of the framework. Both last for one call of the engine, and `usage_` is also dropped when
  // that call allocates or frees device memory.
  std::optional<cuda::Stream> stream_;
  std::optional<budget::Usage> usage_;
  std::mutex mutex_;
  std::thread::id owner_;
  std::optional<int> tier_forks_;  // timing::count_forks() when the tier was opened
  std::unique_ptr<budget::Engine> engine_;
};

}  // namespace stepkit::python
