// The work of one call: a list of (target, source) pairs with their layouts simplified.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "core/array.h"

namespace stepkit {

// Every axis that is kept has at least two elements, and a count fits 63 bits.
inline constexpr int kMaxDims = 63;

struct Dim {
  int64_t size;
  int64_t dst_stride;  // bytes
  int64_t src_stride;
};

// For a reduction or an update in place, both sides are the same array.
struct Segment {
  Address dst;
  Address src;
  int64_t count;
  uint32_t first_dim;
  uint8_t ndim;  // 0 when both sides are dense and in the same order
  DType dst_type;
  DType src_type;
  int8_t device;

  bool dense() const { return ndim == 0; }
};
static_assert(sizeof(Segment) == 32, "this is most of a call's memory per array");

// Segment i belongs to entry i of the caller's list, so that errors can name it.
class Batch {
 public:
  explicit Batch(size_t capacity) { segments_.reserve(capacity); }

  // The views have the same shape and device.
  void add(const ArrayView& dst, const ArrayView& src) {
    segments_.push_back(
        {dst.data, src.data, dst.count, 0, 0, dst.dtype, src.dtype, static_cast<int8_t>(src.device)});
    if (!dst.contiguous() || (&dst != &src && !src.contiguous())) add_dims(dst, src);
  }
  void add(const ArrayView& array) { add(array, array); }
  void add_zeros(const ArrayView& dst);
  void add_nothing() { segments_.push_back({0, 0, 0, 0, 0, DType::kNone, DType::kNone, kCpu}); }

  // A gather learns its output's type and length only from the whole list. Its targets are first added as
  // slices of unplaced(), whose addresses are element offsets, and then moved to the real output.
  static Flat unplaced(Device device) { return {0, 1, 0, DType::kUInt8, device}; }
  void place_targets(const Flat& flat);

  // The targets of some segments, each as its own source.
  Batch targets_in_place(const std::vector<size_t>& indices) const;

  // Turns a gather into the job of zeroing the gaps between its targets.
  void keep_gaps(const Flat& flat);

  const std::vector<Segment>& segments() const { return segments_; }
  bool has_double() const;
  // Innermost first.
  const Dim* dims(const Segment& segment) const { return dims_.data() + segment.first_dim; }
  // Whether both sides of a segment are the same elements of the same memory.
  bool in_place(const Segment& segment) const;

 private:
  void add_dims(const ArrayView& dst, const ArrayView& src);
  void stride_target(Segment& segment, int64_t stride);

  std::vector<Segment> segments_;
  std::vector<Dim> dims_;
};

}  // namespace stepkit
