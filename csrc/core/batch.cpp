#include "core/batch.h"

#include <algorithm>

namespace stepkit {

// Element-wise work may visit elements in any order. Choosing the target's memory order makes writes
// sequential, and merges the axes of anything dense (transposed, channels_last, reversed) into one.
void Batch::add_dims(const ArrayView& dst, const ArrayView& src) {
  Segment& segment = segments_.back();
  if (segment.count == 0) return;

  Dim dims[kMaxDims];
  dims[0] = {};
  int ndim = 0;
  int64_t inner = 1;
  for (int axis = dst.ndim - 1; axis >= 0; --axis) {
    const int64_t size = dst.shape[axis];
    if (size == 1) continue;
    Dim dim{size, dst.stride(axis, inner), src.stride(axis, inner)};
    inner *= size;
    if (dim.dst_stride < 0) {
      segment.dst += static_cast<Address>(dim.dst_stride * (size - 1));
      segment.src += static_cast<Address>(dim.src_stride * (size - 1));
      dim = {size, -dim.dst_stride, -dim.src_stride};
    }
    dims[ndim++] = dim;
  }
  // A stride of 0 wraps around to the end, so that a broadcast axis goes outermost.
  std::sort(dims, dims + ndim, [](const Dim& a, const Dim& b) {
    return static_cast<uint64_t>(a.dst_stride - 1) < static_cast<uint64_t>(b.dst_stride - 1);
  });

  int last = 0;
  for (int i = 1; i < ndim; ++i) {
    Dim& run = dims[last];
    if (dims[i].dst_stride == run.dst_stride * run.size && dims[i].src_stride == run.src_stride * run.size) {
      run.size *= dims[i].size;
    } else {
      dims[++last] = dims[i];
    }
  }
  if (last == 0 && dims[0].dst_stride == item_size(dst.dtype) && dims[0].src_stride == item_size(src.dtype)) {
    return;
  }
  segment.first_dim = static_cast<uint32_t>(dims_.size());
  segment.ndim = static_cast<uint8_t>(last + 1);
  dims_.insert(dims_.end(), dims, dims + last + 1);
}

void Batch::add_zeros(const ArrayView& dst) {
  add(dst);
  segments_.back().src = 0;
  segments_.back().src_type = DType::kNone;
}

// Gives a dense segment's target a distance between elements.
void Batch::stride_target(Segment& segment, int64_t stride) {
  if (segment.count <= 1 || stride == item_size(segment.dst_type)) return;
  segment.first_dim = static_cast<uint32_t>(dims_.size());
  segment.ndim = 1;
  dims_.push_back({segment.count, stride, item_size(segment.src_type)});
}

void Batch::place_targets(const Flat& flat) {
  for (Dim& dim : dims_) dim.dst_stride *= flat.stride;
  for (Segment& segment : segments_) {
    segment.dst = flat.at(static_cast<int64_t>(segment.dst));
    segment.dst_type = flat.dtype;
    if (segment.dense()) stride_target(segment, flat.stride);
  }
}

Batch Batch::targets_in_place(const std::vector<size_t>& indices) const {
  Batch chosen(indices.size());
  for (const size_t index : indices) {
    Segment& segment = chosen.segments_.emplace_back(segments_[index]);
    segment.src = segment.dst;
    segment.src_type = segment.dst_type;
  }
  for (const Dim& dim : dims_) chosen.dims_.push_back({dim.size, dim.dst_stride, dim.dst_stride});
  return chosen;
}

void Batch::keep_gaps(const Flat& flat) {
  dims_.clear();
  int64_t end = 0;
  for (Segment& segment : segments_) {
    const int64_t start = static_cast<int64_t>(segment.dst - flat.data) / flat.stride;
    const int64_t count = segment.count;
    segment = {flat.at(end), 0, start - end, 0, 0, flat.dtype, DType::kNone, segment.device};
    stride_target(segment, flat.stride);
    end = start + count;
  }
}

bool Batch::has_double() const {
  return std::any_of(segments_.begin(), segments_.end(),
                     [](const Segment& s) { return component(s.src_type) == DType::kFloat64; });
}

bool Batch::in_place(const Segment& segment) const {
  const Dim* first = dims(segment);
  return segment.dst == segment.src && segment.dst_type == segment.src_type &&
         std::all_of(first, first + segment.ndim, [](const Dim& d) { return d.dst_stride == d.src_stride; });
}

}  // namespace stepkit
