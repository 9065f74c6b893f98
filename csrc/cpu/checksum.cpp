#include "cpu/checksum.h"

#include <algorithm>
#include <atomic>
#include <cstring>

#include "cpu/parallel.h"

namespace stepkit::cpu {

uint64_t checksum_of_piece(Address address, int64_t bytes) {
  using namespace checksum;
  const auto* const data = reinterpret_cast<const unsigned char*>(address);
  const int64_t cells = bytes / kCellBytes, rest = bytes % kCellBytes;
  uint64_t sum = rest ? hash(load_bytewise(data + cells * kCellBytes, rest), cells) : 0;
#pragma GCC unroll 4
  for (int64_t position = 0; position < cells; ++position) {
    Cell cell;
    std::memcpy(&cell, data + position * kCellBytes, sizeof cell);
    sum += hash(cell, position);
  }
  return sum;
}

uint64_t checksum_of(Address data, int64_t bytes, uint64_t (*of_piece)(Address, int64_t)) {
  using checksum::kPieceBytes;
  std::atomic<uint64_t> total = 0;
  const auto add_piece = [&](size_t piece) {
    const int64_t start = static_cast<int64_t>(piece) * kPieceBytes;
    const uint64_t own = of_piece(data + static_cast<Address>(start), std::min(bytes - start, kPieceBytes));
    // An odd factor loses no bit, and tells the pieces apart.
    total.fetch_add(own * (2 * piece + 1), std::memory_order_relaxed);
  };
  parallel_for(static_cast<size_t>(checksum::count_pieces(bytes)), bytes, add_piece, {});
  return total;
}

}  // namespace stepkit::cpu
