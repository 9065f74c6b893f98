// Where each buffer's contents are, and the safe ways to change that. It decides nothing.
#pragma once

#include <set>
#include <unordered_map>
#include <utility>

#include "cpu/heap.h"
#include "swap/engine/client.h"
#include "swap/engine/space.h"

namespace stepkit::swap {

struct Buffer {
  Id id;
  Bytes bytes;
  Stream home;  // where its memory was allocated
  Stream last_stream;
  bool resident;
  bool in_use = false;
  bool being_written = false;
  int64_t last_used = 0;  // by the store's clock; 0 before the first use

  std::vector<Extent> on_host{};  // a good copy, or one being made
  std::shared_ptr<Copy> copy_out{};
  std::shared_ptr<Copy> copy_in{};
  bool ahead = false;  // fetched, and not used yet

  // State is always in the program's reach: in its memory, or in its home, which then is what `on_host` has.
  bool is_state = false;
  bool at_home = false;    // it may be resident too, while it is being fetched
  bool only_read = false;  // by its last use
  bool used_in_step = false;
  Home host_home{};
  int64_t mark = 0;  // when its last copy began
};

// Whatever throws, every buffer keeps its contents on the device or on the host.
class Store {
 public:
  using ByAge = std::set<std::pair<int64_t, Id>>;

  Store(Client& client, Device device, Bytes host_budget);

  Buffer* find(Id id);
  Buffer& at(Id id) { return buffers_.at(id); }
  const Buffer& at(Id id) const { return buffers_.at(id); }
  // A buffer that is not resident has no contents yet.
  Buffer& add(Id id, Bytes bytes, Stream home, bool resident);
  // It is resident, unless its contents are `on_host` and go straight to a home.
  Buffer& add_state(Id id, Bytes bytes, Address on_host);
  void remove(Buffer& buffer);

  // Later calls are ordered within this stream.
  void switch_to(Stream stream);
  Stream stream() const { return stream_; }

  void begin_use(Buffer& buffer, bool writes);
  void end_use(Buffer& buffer);
  // Makes a resident buffer's contents ready for the current stream.
  void await(Buffer& buffer);

  // Whether state that is at home can be moved to its memory. Drops a fetch that has gone stale.
  bool can_arrive(Buffer& buffer);
  // Leaves state with one copy: the one that the program sees.
  void distrust(Buffer& buffer);

  // Whether the host budget has room, once copies that are not needed have made way.
  bool find_host_room(Bytes bytes);
  // Starts a copy to the host unless there is one. False if the host budget has no room.
  bool copy_out(Buffer& buffer);
  // Frees the memory of an idle buffer after `copy_out`.
  void release(Buffer& buffer);
  // False if it is `optional` and the device is out of memory.
  bool fetch(Buffer& buffer, bool optional);
  // On the CPU, sees to it that released memory really goes back to the system. Returns whether that took
  // time.
  bool trim_heap(Bytes budget);
  // Fetches everything, and gives the tier up. State stays at home if the device has no room; returns its
  // bytes.
  Bytes close();

  // The resident buffers that are not in use, and the absent ones that have contents, least recently used
  // first. State is never among the absent.
  const ByAge& idle() const { return idle_; }
  const ByAge& absent() const { return absent_; }
  const std::set<Id>& state() const { return state_; }
  Bytes alive_bytes() const { return alive_bytes_; }
  Bytes resident_bytes() const { return resident_bytes_; }
  Bytes in_use_bytes() const { return in_use_bytes_; }
  Bytes absent_bytes() const;
  Bytes ahead_bytes() const { return ahead_bytes_; }
  Bytes host_capacity() const { return space_.capacity() + homes_.capacity(); }
  bool has_tier() const { return tier_ != nullptr; }

  // The copies started since the last call.
  std::vector<std::shared_ptr<Copy>> take_copies() { return std::exchange(started_, {}); }
  // Whether any work has been ordered behind a copy since the last call.
  bool take_waited() { return std::exchange(waited_, false); }

 private:
  static std::pair<int64_t, Id> age(const Buffer& buffer) { return {buffer.last_used, buffer.id}; }
  void finish(Copy& copy, Stream stream);
  void abandon(const std::shared_ptr<Copy>& copy, const Buffer& buffer);
  void drop_host_copy(Buffer& buffer);
  void open_tier();
  Home take_home(Bytes bytes);
  void free(Buffer& buffer);
  void set_ahead(Buffer& buffer, bool ahead);

  Client& client_;
  Device device_;
  Bytes host_budget_;
  std::unordered_map<Id, Buffer> buffers_;
  ByAge idle_;
  ByAge absent_;
  std::set<Id> state_;
  Homes homes_;
  std::unique_ptr<Tier> tier_;  // after what its copies touch, so that they end first
  std::set<Stream> streams_;    // all that have been current
  Space space_;
  cpu::HeapTrimmer heap_;
  std::vector<std::shared_ptr<Copy>> started_;
  Stream stream_ = 0;
  bool waited_ = false;
  int64_t clock_ = 0;
  Bytes alive_bytes_ = 0;
  Bytes resident_bytes_ = 0;
  Bytes in_use_bytes_ = 0;
  Bytes ahead_bytes_ = 0;
  Bytes host_bytes_ = 0;
};

}  // namespace stepkit::swap
