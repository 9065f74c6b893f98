// Where each buffer's contents are, and the safe ways to move them. Callers decide what moves and when.
#pragma once

#include <set>
#include <unordered_map>
#include <utility>

#include "budget/engine/host_memory.h"
#include "budget/engine/idle_queue.h"

namespace stepkit::budget {

struct Buffer {
  Id id;
  Bytes bytes;
  Kind kind;
  Stream alloc_stream;            // in which its memory was allocated
  bool resident;                  // it has memory on the device
  std::vector<Stream> streams{};  // all that have used that memory
  bool in_use = false;
  bool being_written = false;
  int64_t last_used = 0;  // by the store's clock; 0 before the first use

  std::vector<Extent> extents{};  // its host copy, valid or being made
  std::shared_ptr<Copy> copy_out{};
  std::shared_ptr<Copy> copy_in{};
  int64_t copies_out = 0;           // that have been started
  bool prefetched = false;          // and not used yet
  bool discarded = false;           // only a replay can bring its contents back
  bool refilled = false;            // by a replay in `alloc_stream`
  bool is_only_for_replay = false;  // alive only because replays need it

  // The storage of state points at its device memory while it is resident, and otherwise at its host copy.
  bool is_state = false;
  StateCopy state_copy{};  // in place of `extents`
  bool is_staged = false;  // resident, but its storage still points at the host copy
  bool used_in_step = false;
  Bytes misalignment = 0;  // of its first address; kept, since kernels can round differently at another

  bool has_host_copy() const { return !extents.empty() || state_copy.block; }
};

struct Move {
  enum Kind { kCopyOut, kEvict, kFetch, kStage, kDiscard } kind;
  Id buffer;
};

// Whatever throws, every buffer keeps its contents on the device or on the host.
//
// The program can write to state at any time, in ways that nothing reports. Two rules keep every such write.
// State is copied only in the call that repoints its storage, so no write can come between the two; `stage`
// is the one exception. And a host copy that is kept while its state is resident is never trusted: checksums
// find what has changed.
class Store {
 public:
  using ByAge = std::set<Age>;

  Store(Client& client, Device device, Bytes host_budget);

  Buffer* find(Id id);
  Buffer& at(Id id) { return buffers_.at(id); }
  const Buffer& at(Id id) const { return buffers_.at(id); }
  // A buffer that is not resident has no contents yet.
  Buffer& add(Id id, Bytes bytes, Kind kind, Stream alloc_stream, bool resident);
  // The state is resident, unless `on_host` gives contents to put in a host copy. False if that copy fails.
  bool add_state(Id id, Bytes bytes, Kind kind, Bytes misalignment, Address on_host);
  void remove(Buffer& buffer);

  // Later calls are ordered within the stream that is current now.
  void use_current_stream();
  cuda::Queue queue() const { return {device_, stream_}; }

  void begin_use(Buffer& buffer, bool writes);
  void end_use(Buffer& buffer);
  // Makes a resident buffer's contents ready for the current stream.
  void await(Buffer& buffer);

  // Takes the host copies of state out of a file that a forked child shares.
  void remap_after_fork();

  // Starts a copy to the host ahead of an eviction, unless there is one or the buffer is state. False if the
  // host budget has no room.
  bool copy_out(Buffer& buffer);
  // Frees the memory of an idle buffer, unless the host budget has no room or it is state that is held.
  void evict(Buffer& buffer);
  // False if it is `optional` and the device is out of memory. State that is held stays where it is.
  bool fetch(Buffer& buffer, bool optional);
  // *Staging*, on a GPU, starts to fetch a frozen weight ahead of its use. The program sees the host copy
  // until `await`. If it may have written to that copy since the eviction, the weight is fetched at its use.
  bool can_stage(const Buffer& buffer);
  // False if the device is out of memory.
  bool stage(Buffer& buffer);
  // Frees an idle buffer's memory with no copy, if the front end can recompute it.
  bool discard(Buffer& buffer);
  // The front end has given a discarded buffer new memory, which work in the current stream fills.
  void refill(Buffer& buffer);
  // Adds a resident buffer that the program is done with, and that only replays need.
  void add_replay_input(Id id, Bytes bytes, Stream alloc_stream);
  // On the CPU, returns freed heap memory to the system if enough has built up. Returns whether it trimmed.
  bool trim_heap(Bytes budget);
  // Fetches everything, and closes the tier. State stays on the host if it is held, or if the device has no
  // room. Returns the bytes that stay.
  Bytes close();

  // Whether all buffers are resident, and using one would take no bookkeeping: there is no copy to wait for
  // or to drop, and no other stream to order it with.
  bool is_at_rest() const;

  IdleQueue& idle() { return idle_; }
  // The absent buffers that have contents, least recently used first. State is never among them.
  const ByAge& absent() const { return absent_; }
  const std::set<Id>& ids() const { return ids_; }
  const std::set<Id>& state() const { return state_; }
  Bytes alive_bytes() const { return alive_bytes_ - replay_input_bytes_; }
  Bytes state_bytes() const { return state_bytes_; }
  Bytes absent_state_bytes() const { return state_bytes_ - resident_state_bytes_; }
  Bytes resident_bytes() const { return resident_bytes_; }
  const ByKind& resident_by_kind() const { return resident_by_kind_; }
  Bytes in_use_bytes() const { return in_use_bytes_; }
  Bytes absent_bytes() const;
  Bytes prefetched_bytes() const { return prefetched_bytes_; }
  const HostMemory& host() const { return host_; }

  // The moves made since the last call.
  std::vector<Move> take_moves() { return std::exchange(moves_, {}); }
  // The copies started since the last call.
  std::vector<std::shared_ptr<Copy>> take_copies() { return std::exchange(started_, {}); }
  // Whether any work has been ordered behind a copy since the last call.
  bool take_waited() { return std::exchange(waited_, false); }

 private:
  static Age age(const Buffer& buffer) { return {buffer.last_used, buffer.id}; }
  std::shared_ptr<Copy> start_copy(const Buffer& buffer, bool outward, Address memory);
  void finish(Copy& copy, Stream stream);
  void finish_in_all_streams(Copy& copy);
  void abandon(const std::shared_ptr<Copy>& copy, const Buffer& buffer);
  void drop_host_copy(Buffer& buffer);
  bool take_host_copy(Buffer& buffer);
  bool move_state(Buffer& buffer, bool outward);
  void order_after_other_streams();
  void note_fetched(Buffer& buffer, Move::Kind kind);
  void leave_idle(const Buffer& buffer);
  void free(Buffer& buffer);
  void count_resident(const Buffer& buffer, Bytes change);
  void set_prefetched(Buffer& buffer, bool prefetched);

  Client& client_;
  Device device_;
  std::unordered_map<Id, Buffer> buffers_;
  IdleQueue idle_;
  ByAge spare_copies_;  // the idle buffers that still have the host copy which they were fetched from
  ByAge absent_;
  std::set<Id> ids_;  // in the order they were added
  std::set<Id> state_;
  HostMemory host_;           // destroyed before `buffers_`, so that its copies end first
  std::set<Stream> streams_;  // all that have been current
  memory::HeapTrimmer heap_;
  std::vector<std::shared_ptr<Copy>> started_;
  std::vector<Move> moves_;
  Stream stream_ = 0;
  bool waited_ = false;
  int64_t clock_ = 0;
  Bytes alive_bytes_ = 0;
  Bytes state_bytes_ = 0, resident_state_bytes_ = 0;
  Bytes replay_input_bytes_ = 0;
  Bytes resident_bytes_ = 0;
  ByKind resident_by_kind_{};
  Bytes in_use_bytes_ = 0;
  Bytes prefetched_bytes_ = 0;
};

}  // namespace stepkit::budget
