#include "budget/engine/host_memory.h"

#include <utility>

#include "core/checksum.h"

namespace stepkit::budget {

Bytes HostMemory::growth_for(Bytes bytes, bool for_blocks) {
  const Bytes room = std::min(budget_ - capacity(), client_.host_room());
  // Memory is slow to pin or map, so it is taken in multiples of `bytes`, since the same sizes recur. A file
  // that is not mapped grows for free.
  const Bytes batch = for_blocks        ? std::max(capacity() / 16, memory::kLargePage)
                      : device_ == kCpu ? 0
                                        : std::min(capacity() / 16, memory::kLargePage);
  const Bytes count = std::max<Bytes>(std::min(batch, room / 16) / bytes, 1);
  // Huge pages make blocks quicker to write, but rounding up to them would waste part of a host budget.
  const Bytes unit =
      for_blocks && device_ == kCpu && budget_ == kUnlimited ? memory::kLargePage : memory::page_bytes();
  const Bytes wanted = round_up(count * bytes, unit), least = round_up(bytes, memory::page_bytes());
  return wanted <= room ? wanted : least <= room ? least : 0;
}

Tier& HostMemory::open_tier() {
  if (!tier_) tier_ = client_.open_tier();
  for (const Stream stream : std::exchange(awaited_streams_, {})) tier_->order_after(stream);
  return *tier_;
}

void HostMemory::order_after(Stream stream) {
  tier_ ? tier_->order_after(stream) : void(awaited_streams_.insert(stream));
}

std::vector<Extent> HostMemory::take_extents(Bytes bytes) {
  if (const Bytes shortfall = extents_.shortfall(bytes)) {
    const Bytes growth = growth_for(shortfall, false);
    if (growth == 0) return {};
    Tier& tier = open_tier();
    client_.while_waiting([&] { tier.grow(extents_.capacity() + growth); });
    extents_.resize(extents_.capacity() + growth);
  }
  return extents_.take(bytes);
}

HostBlock HostMemory::take_block(Bytes bytes, Bytes misalignment) {
  // A GPU can reach only pinned memory, so its checksums follow the contents in the block.
  const Bytes checksums = device_ == kCpu ? 0 : 8 * checksum::count_pieces(bytes);
  const Bytes padded = round_up(round_up(misalignment + bytes, 8) + checksums, HostBlocks::kAlignment);
  HostBlock block = blocks_.take(padded);
  if (!block) {
    const Bytes growth = growth_for(padded, true);
    if (growth == 0) return {};
    Tier& tier = open_tier();
    client_.while_waiting([&] { blocks_.add_chunk(tier.map(growth), growth); });
    block = blocks_.take(padded);
  }
  return {block, block.get() + misalignment};
}

void HostMemory::trim() {
  if (!tier_) return;
  client_.while_waiting([&] {
    blocks_.trim();
    if (extents_.used_end() < extents_.capacity()) extents_.resize(tier_->shrink(extents_.used_end()));
  });
}

void HostMemory::close() {
  client_.while_waiting([&] { tier_.reset(); });
  extents_ = {};
  blocks_ = {};
}

}  // namespace stepkit::budget
