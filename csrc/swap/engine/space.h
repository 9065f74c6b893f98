#pragma once

#include <map>
#include <set>

#include "swap/engine/tier.h"

namespace stepkit::swap {

// Shares out a tier's space. A request may be met in several pieces, so the space never has to be larger than
// the most that was in use at once.
class Space {
 public:
  // How large the tier must be before `take(bytes)`.
  Bytes capacity_for(Bytes bytes) const { return std::max(capacity_, taken_ + padded(bytes)); }
  Bytes capacity() const { return capacity_; }

  // The extents' lengths add up to `bytes`.
  std::vector<Extent> take(Bytes bytes) {
    const Bytes needed = capacity_for(bytes);
    if (needed > capacity_) add_hole({capacity_, needed - capacity_});
    capacity_ = needed;
    taken_ += padded(bytes);
    std::vector<Extent> extents;
    while (bytes > 0) {
      auto best = by_size_.lower_bound({bytes, 0});
      const auto [size, offset] = best != by_size_.end() ? *best : *by_size_.rbegin();
      remove_hole({offset, size});
      extents.push_back({offset, std::min(size, bytes)});
      if (size > padded(bytes)) add_hole({offset + padded(bytes), size - padded(bytes)});
      bytes -= size;
    }
    return extents;
  }

  void give(const std::vector<Extent>& extents) {
    for (const Extent& extent : extents) {
      taken_ -= padded(extent.bytes);
      add_hole({extent.offset, padded(extent.bytes)});
    }
  }

 private:
  // Whole pages, so that a write never has to read one first.
  static Bytes padded(Bytes bytes) { return (bytes + 4095) / 4096 * 4096; }

  void add_hole(Extent hole) {
    if (const auto next = holes_.find(hole.offset + hole.bytes); next != holes_.end()) {
      hole.bytes += next->second;
      remove_hole({next->first, next->second});
    }
    if (auto previous = holes_.lower_bound(hole.offset); previous != holes_.begin()) {
      const auto [offset, bytes] = *--previous;
      if (offset + bytes == hole.offset) {
        remove_hole({offset, bytes});
        hole = {offset, bytes + hole.bytes};
      }
    }
    holes_[hole.offset] = hole.bytes;
    by_size_.emplace(hole.bytes, hole.offset);
  }

  void remove_hole(Extent hole) {
    holes_.erase(hole.offset);
    by_size_.erase({hole.bytes, hole.offset});
  }

  Bytes capacity_ = 0;
  Bytes taken_ = 0;
  std::map<Bytes, Bytes> holes_;
  std::set<std::pair<Bytes, Bytes>> by_size_;
};

}  // namespace stepkit::swap
