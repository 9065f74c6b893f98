// Allocates host copies in the tier. All the tier's memory, used or not, stays within the host budget.
#pragma once

#include <set>

#include "budget/engine/client.h"
#include "budget/engine/extent_allocator.h"

namespace stepkit::budget {

class HostMemory {
 public:
  HostMemory(Client& client, Device device, Bytes budget)
      : client_(client), device_(device), budget_(budget) {}

  // Both return nothing if there is no room. A block starts `misalignment` bytes past an aligned address.
  std::vector<Extent> take_extents(Bytes bytes);
  HostBlock take_block(Bytes bytes, Bytes misalignment);
  void give_back(const std::vector<Extent>& extents) { extents_.give_back(extents); }
  // Returns to the system what is not in use, so that its share of the budget can serve other sizes.
  void trim();
  void close();

  // Makes all later copies wait for the work now in a stream.
  void order_after(Stream stream);
  // Null until something has been taken.
  Tier* tier() const { return tier_.get(); }
  Bytes capacity() const { return extents_.capacity() + blocks_.capacity(); }
  Bytes budget() const { return budget_; }

 private:
  // How much to ask of the system for `bytes` more; 0 if that would be too much.
  Bytes growth_for(Bytes bytes, bool for_blocks);
  Tier& open_tier();

  Client& client_;
  Device device_;
  Bytes budget_;
  ExtentAllocator extents_;
  HostBlocks blocks_;
  std::set<Stream> awaited_streams_;  // streams to pass to `Tier::order_after` once the tier is open
  std::unique_ptr<Tier> tier_;        // destroyed before `blocks_`, so that its copies end first
};

}  // namespace stepkit::budget
