#include <algorithm>
#include <map>

#include "budget/engine/tier.h"
#include "core/errors.h"

namespace stepkit::budget {
namespace {

class StreamCopy : public Copy {
 public:
  using Copy::Copy;
  bool done() override { return ended.reached(); }
  void finish(Stream stream) override { ended.block_stream(stream); }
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

// Pinning is slow, so memory is kept while the host has room. The space grows by what is missing, and a
// buffer may lie across chunks, so none is lost to rounding or fragmentation.
class PinnedTier : public Tier {
 public:
  explicit PinnedTier(Device device) : out_(device), in_(device) {}

  void grow(Bytes to) override {
    Chunk chunk{capacity(), map(to - capacity())};
    chunks_[to] = std::move(chunk);
  }

  Bytes shrink(Bytes to) override {
    while (!chunks_.empty() && chunks_.rbegin()->second.offset >= to) chunks_.erase(capacity());
    return capacity();
  }

  HostBlock map(Bytes bytes) override {
    const Device device = out_.queue.device;
    const Address memory = cuda::pin(static_cast<size_t>(bytes), device);
    if (!memory) {
      throw MemoryError(concat("the system refused to pin ", size_text(bytes),
                               " more of host memory. Raise the budget, or free host memory"));
    }
    return {reinterpret_cast<char*>(memory), [memory, device](char*) { cuda::unpin(memory, device); }};
  }

  std::shared_ptr<Copy> copy(bool outward, Address memory, std::vector<Extent> extents, Bytes bytes,
                             Stream stream) override {
    return enqueue(outward, bytes, stream, [&](cuda::Queue queue) {
      for (Extent rest : extents) {
        while (rest.bytes > 0) {
          const auto [host, count] = locate(rest);
          cuda::copy_async(outward ? host : memory, outward ? memory : host, static_cast<size_t>(count),
                           queue);
          memory += static_cast<Address>(count);
          rest = {rest.offset + count, rest.bytes - count};
        }
      }
    });
  }

  std::shared_ptr<Copy> fetch_state(StateCopy& copy, Address memory, Bytes bytes, Stream stream) override {
    // HostMemory leaves room for the checksums after the contents.
    const auto end = static_cast<Bytes>(address_of(copy.block)) + bytes;
    copy.checksums = {copy.block, reinterpret_cast<char*>(round_up(end, sizeof(uint64_t)))};
    return enqueue(false, bytes, stream, [&](cuda::Queue queue) {
      cuda::copy_async(memory, address_of(copy.block), static_cast<size_t>(bytes), queue);
      cuda::take_checksums(memory, bytes, address_of(copy.checksums), queue);
    });
  }

  // Only the GPU learns which pieces have changed, so those are not counted as transferred bytes.
  std::shared_ptr<Copy> write_back(const StateCopy& copy, Address memory, Bytes bytes,
                                   Stream stream) override {
    const Address host = address_of(copy.block);
    if (!copy.checksums) {
      return enqueue(true, bytes, stream, [&](cuda::Queue queue) {
        cuda::copy_async(host, memory, static_cast<size_t>(bytes), queue);
      });
    }
    // The step has to wait for this kernel at once, and in a copy stream it would queue behind other copies.
    const cuda::Queue queue{out_.queue.device, stream};
    auto changes = std::make_shared<StreamCopy>(true, 0);
    cuda::copy_changed_pieces(host, memory, bytes, address_of(copy.checksums), queue);
    changes->ended.set(queue);
    return changes;
  }

  void order_after(Stream stream) override {
    cuda::order_after(out_.queue, stream);
    cuda::order_after(in_.queue, stream);
  }

 private:
  struct Chunk {
    Bytes offset;
    HostBlock memory;
  };

  static Address address_of(const HostBlock& block) { return reinterpret_cast<Address>(block.get()); }

  template <class Work>
  std::shared_ptr<Copy> enqueue(bool outward, Bytes bytes, Stream stream, const Work& work) {
    const cuda::Queue queue = (outward ? out_ : in_).queue;
    auto copy = std::make_shared<StreamCopy>(outward, bytes);
    // For a fetch, this waits for the kernels that used the memory before the allocator handed it out again.
    cuda::order_after(queue, stream);
    copy->started.set(queue);
    work(queue);
    copy->ended.set(queue);
    return copy;
  }

  Bytes capacity() const { return chunks_.empty() ? 0 : chunks_.rbegin()->first; }
  // The start of an extent, and how much of it is contiguous.
  std::pair<Address, Bytes> locate(Extent extent) const {
    const auto& [end, chunk] = *chunks_.upper_bound(extent.offset);
    return {reinterpret_cast<Address>(chunk.memory.get() + (extent.offset - chunk.offset)),
            std::min(extent.bytes, end - extent.offset)};
  }

  std::map<Bytes, Chunk> chunks_;  // by where they end; before the streams, so that it outlives the copies
  CopyStream out_;
  CopyStream in_;
};

}  // namespace

std::unique_ptr<Tier> make_pinned_tier(Device device) { return std::make_unique<PinnedTier>(device); }

}  // namespace stepkit::budget
