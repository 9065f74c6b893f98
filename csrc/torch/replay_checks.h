// Evidence that a replay has given the bits of the first run. A checksum of each storage is taken when it is
// discarded, and compared after its replay. That catches what the tape cannot see: a write that PyTorch does
// not count, or a kernel that varies.
#pragma once

#include <set>

#include "cpu/checksum.h"
#include "cpu/machine.h"
#include "torch/storage_memory.h"

namespace stepkit::torch {

// A GPU's allocator gives at least 512 bytes, and each allocation is slow. So several checksums share a
// block.
struct ChecksumBlock {
  LooseMemory memory;
  cuda::Stream stream;
  int64_t used = 0;
};

struct Checksum {
  uint64_t total = 0;  // on the CPU
  std::shared_ptr<ChecksumBlock> block{};
  Address pieces = 0;  // on a GPU, within that block
};

class ReplayChecks {
 public:
  ReplayChecks(Swapper& swapper, const StorageLayout& layout)
      : swapper_(swapper), layout_(layout), device_(swapper.device) {}
  ReplayChecks(const ReplayChecks&) = delete;
  ~ReplayChecks() {
    if (differs_) cuda::unpin(reinterpret_cast<Address>(differs_), device_);
  }

  // Call `take` and `compare` only while holding Swapper::Exclusive.
  Checksum take(const StorageMemory& memory) {
    const auto data = reinterpret_cast<Address>(memory.data);
    if (device_ == kCpu) return {cpu::checksum_of(data, memory.bytes, cpu::loops().quick_checksum)};
    const int64_t bytes = checksum::count_pieces(memory.bytes) * 8;
    const std::shared_ptr<ChecksumBlock> block = block_with_room(bytes);
    const Address pieces =
        reinterpret_cast<Address>(block->memory.fields().data) + static_cast<Address>(block->used);
    block->used += bytes;
    cuda::take_checksums(data, memory.bytes, pieces, {device_, block->stream});
    return {0, block, pieces};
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
    const cuda::Stream taken_in = before.block->stream;
    if (queue.stream != taken_in) cuda::order_after(queue, taken_in);
    cuda::compare_checksums(data, memory.bytes, before.pieces, reinterpret_cast<Address>(differs_), queue);
    // The checksums' memory is handed out again in the stream that took them.
    if (queue.stream != taken_in) cuda::order_after({device_, taken_in}, queue.stream);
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
  std::shared_ptr<ChecksumBlock> block_with_room(int64_t bytes) {
    const cuda::Stream stream = swapper_.stream();
    std::shared_ptr<ChecksumBlock> block = latest_.lock();
    if (block && block->stream == stream && block->used + bytes <= block->memory.fields().bytes) return block;
    const py::object room =
        swapper_.allocate_memory(std::max(bytes, std::clamp<int64_t>(8 * bytes, 512, 64 << 10)));
    latest_ = block =
        std::make_shared<ChecksumBlock>(ChecksumBlock{LooseMemory(layout_.memory_of(room)), stream});
    return block;
  }

  Swapper& swapper_;
  const StorageLayout& layout_;
  const Device device_;
  std::weak_ptr<ChecksumBlock> latest_;
  int* differs_ = nullptr;  // pinned
  std::set<cuda::Stream> streams_;
};

}  // namespace stepkit::torch
