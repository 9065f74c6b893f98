// Evidence that a replay has given the bits of the first run. A checksum of each storage is taken when it is
// discarded, and compared after its replay. That catches what the tape cannot see: a write that PyTorch does
// not count, or a kernel that varies.
#pragma once

#include <set>

#include "cpu/checksum.h"
#include "cpu/machine.h"
#include "torch/storage_memory.h"

namespace stepkit::torch {

struct Checksum {
  uint64_t total = 0;    // on the CPU
  LooseMemory pieces{};  // on a GPU, in its memory
  cuda::Stream stream = 0;
};

class ReplayChecks {
 public:
  ReplayChecks(Swapper& swapper, const StorageLayout& layout)
      : swapper_(swapper), layout_(layout), device_(swapper.device) {}
  ReplayChecks(const ReplayChecks&) = delete;
  ~ReplayChecks() {
    if (differs_) cuda::unpin(reinterpret_cast<Address>(differs_), device_);
  }

  // This and `compare` are for within a call of the engine.
  Checksum take(const StorageMemory& memory) {
    const auto data = reinterpret_cast<Address>(memory.data);
    if (device_ == kCpu) return {cpu::checksum_of(data, memory.bytes, cpu::loops().quick_checksum)};
    const py::object room = swapper_.allocate_memory(checksum::count_pieces(memory.bytes) * 8);
    Checksum taken{0, LooseMemory(layout_.memory_of(room)), swapper_.stream()};
    cuda::take_checksums(data, memory.bytes, address_of(taken), {device_, taken.stream});
    return taken;
  }

  // Returns false for a mismatch. On a GPU an answer would stall the host, so there it is left to `finish`.
  bool compare(const Checksum& before, const StorageMemory& memory) {
    const auto data = reinterpret_cast<Address>(memory.data);
    if (device_ == kCpu)
      return cpu::checksum_of(data, memory.bytes, cpu::loops().quick_checksum) == before.total;
    if (!differs_) {
      if (!(differs_ = reinterpret_cast<int*>(cuda::pin(sizeof(int), device_)))) throw std::bad_alloc();
      *differs_ = 0;
    }
    const cuda::Queue queue{device_, swapper_.stream()};
    if (queue.stream != before.stream) cuda::follow(queue, before.stream);
    cuda::compare_checksums(data, memory.bytes, address_of(before), reinterpret_cast<Address>(differs_),
                            queue);
    // The checksums' memory is handed out again in the stream that took them.
    if (queue.stream != before.stream) cuda::follow({device_, before.stream}, queue.stream);
    streams_.insert(queue.stream);
    return true;
  }

  // Waits for the comparisons that a GPU has yet to make, and returns whether all have matched.
  bool finish() {
    if (streams_.empty()) return true;
    swapper_.while_waiting([this, streams = std::exchange(streams_, {})] {
      for (const cuda::Stream stream : streams) cuda::synchronize_stream({device_, stream});
    });
    return !std::exchange(*differs_, 0);
  }

 private:
  static Address address_of(const Checksum& checksum) {
    return reinterpret_cast<Address>(checksum.pieces.fields().data);
  }

  Swapper& swapper_;
  const StorageLayout& layout_;
  const Device device_;
  int* differs_ = nullptr;  // pinned
  std::set<cuda::Stream> streams_;
};

}  // namespace stepkit::torch
