// Whether arrays share memory. Every "yes" is certain. Deciding this for arbitrary strides is NP-hard, so the
// search is bounded and an undecided case counts as "no"; interleaved views such as x[0::2] and x[1::2] pass.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "core/batch.h"

namespace stepkit {

// The bytes that one side of a segment touches.
class Region {
 public:
  static Region target(const Batch& batch, const Segment& s) {
    return {s.dst, s.count, s.dst_type, batch.dims(s), s.ndim, &Dim::dst_stride};
  }
  static Region source(const Batch& batch, const Segment& s) {
    return {s.src, s.count, s.src_type, batch.dims(s), s.ndim, &Dim::src_stride};
  }

  Address begin() const { return begin_; }
  Address end() const { return end_; }
  bool overlaps(const Region& other) const {
    return begin_ < other.end_ && other.begin_ < end_ && meets(other);
  }
  bool overlaps_itself() const;

 private:
  Region(Address data, int64_t count, DType dtype, const Dim* dims, int ndim, int64_t Dim::* stride)
      : begin_(data), dims_(dims), stride_(stride), ndim_(ndim) {
    run_ = count == 0 ? 0 : item_size(dtype) * (ndim == 0 ? count : 1);
    end_ = data + static_cast<Address>(run_);
    for (int i = 0; i < ndim; ++i) {
      const int64_t reach = dims[i].*stride * (dims[i].size - 1);
      (reach < 0 ? begin_ : end_) += static_cast<Address>(reach);
    }
  }
  bool meets(const Region& other) const;

  Address begin_;
  Address end_;
  int64_t run_;  // contiguous bytes at each position
  const Dim* dims_;
  int64_t Dim::* stride_;
  int ndim_;
};

// A batch's targets in address order.
class TargetIndex {
 public:
  explicit TargetIndex(const Batch& batch);

  // Two segments whose targets overlap, the lower index first; the same one twice if it overlaps itself.
  std::optional<std::pair<size_t, size_t>> find_clash() const;
  // A segment whose target overlaps `region`.
  std::optional<size_t> find(const Region& region) const;

 private:
  Region region(uint32_t index) const { return Region::target(batch_, batch_.segments()[index]); }

  const Batch& batch_;
  std::vector<uint32_t> order_;
};

}  // namespace stepkit
