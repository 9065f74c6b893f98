#include "cpu/strided.h"

#include <cstdlib>
#include <cstring>

#ifdef __SSE2__
#include <emmintrin.h>
#endif

namespace stepkit::cpu {
namespace {

template <int kSize>
void copy_elements(Block dst, Block src, int64_t rows, int64_t columns) {
  for (int64_t row = 0; row < rows; ++row) {
    char* to = dst.data + row * dst.row_stride;
    const char* from = src.data + row * src.row_stride;
#pragma GCC unroll 4
    for (int64_t i = 0; i < columns; ++i)
      std::memcpy(to + i * dst.column_stride, from + i * src.column_stride, kSize);
  }
}

Block from(const Block& block, int64_t row, int64_t column) {
  return {block.data + row * block.row_stride + column * block.column_stride, block.row_stride,
          block.column_stride};
}

Block flipped(const Block& block) { return {block.data, block.column_stride, block.row_stride}; }

#ifdef __SSE2__
// A square of 16-byte rows, transposed in registers: interleaving row i with row i + N/2, log2(N) times over.
template <int kSize>
inline void transpose_square(char* dst, int64_t dst_stride, const char* src, int64_t src_stride) {
  constexpr int N = 16 / kSize;
  __m128i rows[N], next[N];
  for (int i = 0; i < N; ++i)
    rows[i] = _mm_loadu_si128(reinterpret_cast<const __m128i*>(src + i * src_stride));
#pragma GCC unroll 3
  for (int round = 1; round < N; round *= 2) {
    for (int i = 0; i < N / 2; ++i) {
      const __m128i a = rows[i], b = rows[i + N / 2];
      next[2 * i] = kSize == 4 ? _mm_unpacklo_epi32(a, b) : _mm_unpacklo_epi16(a, b);
      next[2 * i + 1] = kSize == 4 ? _mm_unpackhi_epi32(a, b) : _mm_unpackhi_epi16(a, b);
    }
    for (int i = 0; i < N; ++i) rows[i] = next[i];
  }
  for (int i = 0; i < N; ++i) _mm_storeu_si128(reinterpret_cast<__m128i*>(dst + i * dst_stride), rows[i]);
}
#endif

// The target is contiguous along columns and the source along rows, as between channels_last and row-major.
template <int kSize>
void transpose(const Block& dst, const Block& src, int64_t rows, int64_t columns) {
  int64_t square_rows = 0, square_columns = 0;
#ifdef __SSE2__
  if constexpr (kSize == 2 || kSize == 4) {
    constexpr int N = 16 / kSize;
    square_rows = rows / N * N;
    square_columns = columns / N * N;
    for (int64_t row = 0; row < square_rows; row += N) {
      for (int64_t column = 0; column < square_columns; column += N) {
        transpose_square<kSize>(from(dst, row, column).data, dst.row_stride, from(src, row, column).data,
                                src.column_stride);
      }
    }
  }
#endif
  copy_elements<kSize>(flipped(from(dst, 0, square_columns)), flipped(from(src, 0, square_columns)),
                       columns - square_columns, square_rows);
  copy_elements<kSize>(from(dst, square_rows, 0), from(src, square_rows, 0), rows - square_rows, columns);
}

template <int kSize>
void copy_sized(const Block& dst, const Block& src, int64_t rows, int64_t columns) {
  if (dst.column_stride != kSize || src.row_stride != kSize)
    return copy_elements<kSize>(dst, src, rows, columns);
  // Patches of about 4 KB, so that each cache line is used up while it is in the first-level cache.
  constexpr int64_t kSide = 32;
  const int64_t height = columns < kSide ? 4 * kSide : kSide;
  const int64_t width = rows < kSide ? 4 * kSide : kSide;
  for (int64_t row = 0; row < rows; row += height) {
    for (int64_t column = 0; column < columns; column += width) {
      transpose<kSize>(from(dst, row, column), from(src, row, column), std::min(height, rows - row),
                       std::min(width, columns - column));
    }
  }
}

}  // namespace

void copy_block(const Block& dst, const Block& src, int64_t rows, int64_t columns, int size) {
  switch (size) {
    case 1:
      return copy_sized<1>(dst, src, rows, columns);
    case 2:
      return copy_sized<2>(dst, src, rows, columns);
    case 4:
      return copy_sized<4>(dst, src, rows, columns);
    case 8:
      return copy_sized<8>(dst, src, rows, columns);
    default:
      return copy_sized<16>(dst, src, rows, columns);
  }
}

}  // namespace stepkit::cpu
