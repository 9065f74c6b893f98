// Checksums that tell whether memory has been written since it was copied. Both back ends share them.
//
// Memory is cut into *pieces*, each with its own checksum, so that only the pieces that changed are copied
// again. A piece's checksum is the sum of the hashes of its *cells*, which can be added up in any order.
#pragma once

#include "core/elements.h"

namespace stepkit::checksum {

inline constexpr int64_t kPieceBytes = 64 << 10;

// The last cell of a piece is padded with zeros.
struct alignas(16) Cell {
  uint64_t low, high;
};
inline constexpr int64_t kCellBytes = sizeof(Cell);

constexpr int64_t count_pieces(int64_t bytes) { return (bytes + kPieceBytes - 1) / kPieceBytes; }

// A plain sum would miss values that trade places, and pairs of flipped signs. So each half of the cell is
// mixed with the cell's position, and the two are multiplied to 128 bits.
STEPKIT_INLINE uint64_t hash(Cell cell, int64_t position) {
  const uint64_t serial = static_cast<uint64_t>(position) + 1;
  __extension__ using Wide = unsigned __int128;
  const Wide product =
      Wide{cell.low ^ (serial * 0x9e3779b97f4a7c15)} * (cell.high ^ (serial * 0xd1342543de82ef95));
  return static_cast<uint64_t>(product) ^ static_cast<uint64_t>(product >> 64);
}

// The cell that starts at `data`, of which only the first `bytes` may exist. It needs no alignment.
STEPKIT_INLINE Cell load_bytewise(const unsigned char* data, int64_t bytes) {
  Cell cell{0, 0};
  for (int64_t i = 0; i < bytes && i < kCellBytes; ++i) {
    const uint64_t bits = uint64_t{data[i]} << (8 * (i % 8));
    cell = i < 8 ? Cell{cell.low | bits, cell.high} : Cell{cell.low, cell.high | bits};
  }
  return cell;
}

}  // namespace stepkit::checksum
