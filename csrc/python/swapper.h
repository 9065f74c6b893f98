// The swap engine, over memory that Python objects own. All bookkeeping is on this side, where Ctrl-C cannot
// stop it halfway.
#pragma once

#include <unistd.h>

#include <mutex>
#include <thread>

#include "memory/allocator.h"
#include "python/ledger.h"
#include "swap/engine/engine.h"

namespace stepkit::python {

class Swapper;
struct Handle;

// All that the Python side knows of one buffer. PyTorch's buffers derive from it.
struct Slot {
  virtual ~Slot() = default;
  // The object that has the contents now.
  virtual const py::object& contents() const { return memory; }
  // For these two, see swap::Client.
  virtual bool is_held(bool /*exactly*/) { return memory.ref_count() > 1; }
  virtual bool repoint(const swap::HostBlock&, swap::Bytes, const std::function<void()>&) { return false; }

  swap::Id id = 0;
  std::weak_ptr<Handle> handle;
  py::object memory;  // on the device; null while it is not resident
  swap::Bytes misalignment = 0;
  bool is_only_held = false;  // see Engine::Origin::kHeld
  // While it may be discarded, what the front end recomputes it from; and while it is, a sample of it.
  py::object value, sample;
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

class Swapper : public swap::Client, public std::enable_shared_from_this<Swapper> {
 public:
  // `backend` is a stepkit.swap._swapping.Backend. `host_room` is None, or gives the bytes that the host can
  // spare. `explain` is None, or for a budget of the whole step does what Client::explain does.
  Swapper(const py::object& backend, Device device, swap::Bytes budget, swap::Bytes prefetch,
          swap::Bytes host_budget, std::string spill_dir, py::object host_room, py::object explain,
          bool may_recompute, bool may_swap);
  ~Swapper() override;

  // The engine, for one thread at a time. Its mutex is taken with the GIL, which is released during waits.
  class Exclusive {
   public:
    explicit Exclusive(Swapper& swapper);
    Exclusive(const Exclusive&) = delete;
    ~Exclusive();
    swap::Engine* operator->() const { return swapper_.engine_.get(); }

   private:
    Swapper& swapper_;
  };
  const swap::Engine& engine() const { return *engine_; }

  // The caller then adds the buffer to the engine. `memory` may be null.
  HandleRef add_slot(std::unique_ptr<Slot> slot, const py::object& memory);
  // Gives a discarded buffer its memory. The caller then tells the engine.
  void refill(Slot& slot, const py::object& memory) { index(slot.memory = memory, slot), snapshot_.reset(); }
  // One index finds a buffer from any object that stands for it: its memory, its host copy or a weight on it.
  HandleRef find(py::handle object) const;
  std::vector<HandleRef> handles() const;
  void index(py::handle object, const Slot& slot) { index_[object.ptr()] = &slot; }
  void unindex(py::handle object, const Slot& slot);
  // Handles die on any thread, and in the garbage collector in the middle of a call, so this may only queue.
  void remove(swap::Id id);
  // Whether the current stream is another than the one that allocated the buffer.
  bool is_in_other_stream(swap::Id id);
  // A forked child has the parent's file, but not its threads or streams.
  bool is_inherited() const { return tier_process_ != 0 && tier_process_ != getpid(); }

  void while_waiting(const std::function<void()>& wait) override;
  const py::object locate_memory, out_of_memory;
  py::object take_sample;  // of some memory; it has to be set before any slot gets a value
  Ledger unmanaged;        // memory that is no buffer, with a swap::Kind for an account

 private:
  void remove_queued() noexcept;
  std::unique_ptr<swap::Tier> open_tier() override;
  bool allocate(swap::Id id, swap::Bytes bytes, bool optional) override;
  void free(swap::Id id) override;
  std::pair<Address, swap::Bytes> locate(swap::Id id) override;
  bool is_held(swap::Id id, bool exactly) override { return slots_.at(id)->is_held(exactly); }
  bool repoint(swap::Id id, const swap::HostBlock& block, swap::Bytes bytes,
               const std::function<void()>& copy) override;
  swap::Snapshot look() override;
  std::optional<swap::Bytes> take_peak() override;
  void limit_spare(std::optional<swap::Bytes> bytes) override;
  swap::ByKind unmanaged_bytes() override;
  bool prepare_discard(swap::Id id) override;
  std::string explain(swap::Bytes needed, bool op_has_ended) override;
  swap::Bytes host_room() override;

  const py::object allocate_, look_, host_room_, explain_;
  const std::shared_ptr<memory::TensorWatch> watch_;  // null unless stepkit's allocator counts for it
  const Device device_;
  const std::string spill_dir_;
  std::unordered_map<PyObject*, const Slot*> index_;
  std::unordered_map<swap::Id, std::unique_ptr<Slot>> slots_;
  swap::Id next_id_ = 0;
  std::vector<swap::Id> queued_removals_;
  std::optional<swap::Snapshot>
      snapshot_;             // until the call of the engine ends, or changes the device's memory
  cuda::Stream stream_ = 0;  // as the framework last gave it
  std::mutex mutex_;
  std::thread::id owner_;
  pid_t tier_process_ = 0;
  std::unique_ptr<swap::Engine> engine_;
};

}  // namespace stepkit::python
