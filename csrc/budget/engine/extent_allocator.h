#pragma once

#include <algorithm>

#include "budget/engine/tier.h"
#include "memory/free_list.h"

namespace stepkit::budget {

// Allocates in a tier's space. A request may be met in several pieces, so the space never has to be larger
// than the most that was in use at once.
class ExtentAllocator {
 public:
  Bytes capacity() const { return capacity_; }
  // By how much the space must grow before `take(bytes)`.
  Bytes shortfall(Bytes bytes) const { return std::max<Bytes>(taken_ + padded(bytes) - capacity_, 0); }
  // The offset from which the whole space is free.
  Bytes used_end() const { return free_.ending_at(capacity_).value_or(capacity_); }

  // `capacity` must be at least `used_end()`.
  void resize(Bytes capacity) {
    const Bytes end = used_end();
    free_.remove(end);
    free_.add(end, capacity - end);
    capacity_ = capacity;
  }

  // The extents' lengths add up to `bytes`.
  std::vector<Extent> take(Bytes bytes) {
    taken_ += padded(bytes);
    std::vector<Extent> extents;
    while (bytes > 0) {
      const Bytes piece = std::min(padded(bytes), free_.largest());
      extents.push_back({*free_.take(piece), std::min(piece, bytes)});
      bytes -= piece;
    }
    return extents;
  }

  void give_back(const std::vector<Extent>& extents) {
    for (const Extent& extent : extents) {
      taken_ -= padded(extent.bytes);
      free_.add(extent.offset, padded(extent.bytes));
    }
  }

 private:
  // Whole pages, so that a write never has to read one first.
  static Bytes padded(Bytes bytes) { return round_up(bytes, memory::page_bytes()); }

  Bytes capacity_ = 0;
  Bytes taken_ = 0;
  FreeList free_;
};

}  // namespace stepkit::budget
