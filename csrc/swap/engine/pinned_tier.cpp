#include "swap/engine/pinned_tier.h"

#include <algorithm>
#include <map>

#include "core/errors.h"
#include "cuda/transfer.h"

namespace stepkit::swap {
namespace {

class StreamCopy : public Copy {
 public:
  using Copy::Copy;
  bool done() override { return ended.reached(); }
  void finish(Stream stream) override { ended.hold_up(stream); }
  bool wait() override {
    ended.wait();
    return true;
  }
};

class CopyStream {
 public:
  explicit CopyStream(Device device) : queue{device, cuda::create_stream(device)} {}
  CopyStream(const CopyStream&) = delete;
  CopyStream& operator=(const CopyStream&) = delete;
  ~CopyStream() { cuda::destroy_stream(queue); }

  const cuda::Queue queue;
};

// Pinning is slow, so memory is kept while the host has room. It grows by what is missing, and a buffer may
// lie across chunks, so none is lost to rounding or fragmentation.
class Arena {
 public:
  explicit Arena(Device device) : device_(device) {}
  Arena(const Arena&) = delete;
  Arena& operator=(const Arena&) = delete;
  ~Arena() {
    for (const auto& [end, chunk] : chunks_) cuda::unpin(chunk.memory, device_);
  }

  Bytes capacity() const { return chunks_.empty() ? 0 : chunks_.rbegin()->first; }

  void grow(Bytes to) {
    const Chunk chunk{capacity(), pin(to - capacity())};
    chunks_[to] = chunk;
  }

  void shrink(Bytes to) {
    while (!chunks_.empty() && chunks_.rbegin()->second.offset >= to)
      cuda::unpin(chunks_.extract(capacity()).mapped().memory, device_);
  }

  Home map(Bytes bytes) {
    return {reinterpret_cast<char*>(pin(bytes)),
            [device = device_](char* memory) { cuda::unpin(reinterpret_cast<Address>(memory), device); }};
  }

  // The start of an extent, and how much of it is contiguous.
  std::pair<Address, Bytes> locate(Extent extent) const {
    if (extent.home) return {reinterpret_cast<Address>(extent.home), extent.bytes};
    const auto& [end, chunk] = *chunks_.upper_bound(extent.offset);
    return {chunk.memory + static_cast<Address>(extent.offset - chunk.offset),
            std::min(extent.bytes, end - extent.offset)};
  }

 private:
  struct Chunk {
    Bytes offset;
    Address memory;
  };

  Address pin(Bytes bytes) {
    const Address memory = cuda::pin(static_cast<size_t>(bytes), device_);
    if (!memory) {
      throw MemoryError(concat("the system refused to pin ", size_text(bytes),
                               " more of host memory. Raise the budget, or free host memory"));
    }
    return memory;
  }

  Device device_;
  std::map<Bytes, Chunk> chunks_;  // by where they end
};

class PinnedTier : public Tier {
 public:
  explicit PinnedTier(Device device) : arena_(device), out_(device), in_(device) {}

  void grow(Bytes capacity) override { arena_.grow(capacity); }
  Bytes shrink(Bytes capacity) override { return arena_.shrink(capacity), arena_.capacity(); }
  Home map(Bytes bytes) override { return arena_.map(bytes); }

  std::shared_ptr<Copy> copy(bool outward, Address memory, std::vector<Extent> extents, Bytes bytes,
                             Stream stream) override {
    const cuda::Queue queue = (outward ? out_ : in_).queue;
    auto copy = std::make_shared<StreamCopy>(outward, bytes);
    // Going in, this waits for the kernels that used the memory before the allocator handed it out again.
    cuda::follow(queue, stream);
    copy->started.set(queue);
    for (Extent rest : extents) {
      while (rest.bytes > 0) {
        const auto [host, count] = arena_.locate(rest);
        cuda::copy_async(outward ? host : memory, outward ? memory : host, static_cast<size_t>(count), queue);
        memory += static_cast<Address>(count);
        rest = {rest.offset + count, rest.bytes - count};
      }
    }
    copy->ended.set(queue);
    return copy;
  }

  void follow(Stream stream) override {
    cuda::follow(out_.queue, stream);
    cuda::follow(in_.queue, stream);
  }

 private:
  Arena arena_;  // first, so that it outlives the copies
  CopyStream out_;
  CopyStream in_;
};

}  // namespace

std::unique_ptr<Tier> make_pinned_tier(Device device) { return std::make_unique<PinnedTier>(device); }

}  // namespace stepkit::swap
