// Moving the elements of strided arrays, with no arithmetic.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/batch.h"

namespace stepkit::cpu {

// Where a block of rows and columns lies on one side. Strides are in bytes.
struct Block {
  char* data;
  int64_t row_stride;
  int64_t column_stride;
};

void copy_block(const Block& dst, const Block& src, int64_t rows, int64_t columns, int size);

// Covers `count` elements of a strided segment, from `begin`, with blocks of its two innermost axes. Calls
// visit(target block, source block, rows, columns) for each, in order.
template <class Visit>
void for_each_block(const Segment& segment, const Dim* dims, int64_t begin, int64_t count, Visit visit) {
  const Dim inner = dims[0];
  const Dim outer = segment.ndim > 1 ? dims[1] : Dim{1, 0, 0};
  while (count > 0) {
    Address dst = segment.dst, src = segment.src;
    int64_t rest = begin;
    for (int i = 0; i < segment.ndim; ++i) {
      const int64_t index = rest % dims[i].size;
      rest /= dims[i].size;
      dst += static_cast<Address>(index * dims[i].dst_stride);
      src += static_cast<Address>(index * dims[i].src_stride);
    }
    const int64_t columns = std::min(count, inner.size - begin % inner.size);
    const int64_t rows =
        columns < inner.size ? 1 : std::min(count / columns, outer.size - begin / inner.size % outer.size);
    visit(Block{reinterpret_cast<char*>(dst), outer.dst_stride, inner.dst_stride},
          Block{reinterpret_cast<char*>(src), outer.src_stride, inner.src_stride}, rows, columns);
    begin += rows * columns;
    count -= rows * columns;
  }
}

}  // namespace stepkit::cpu
