// A *block* has as many cache lines as an element has bits, and is packed into one line: bit i of each packed
// element comes from the element at the same place in line i. So no loop moves data between a vector's lanes,
// and the compiler vectorises them for any instruction set.
#include "cpu/masks.h"

#include <algorithm>
#include <atomic>
#include <cstring>

#include "core/errors.h"
#include "cpu/parallel.h"

namespace stepkit::cpu {
namespace {

constexpr int64_t kPackedLineBytes = 64, kBlocksInTask = 32;

template <class Word>
struct MaskBlock {
  static constexpr int kLanes = kPackedLineBytes / sizeof(Word), kLines = 8 * sizeof(Word);
  static constexpr int64_t kBytes = kLines * kPackedLineBytes;

  // Returns whether each element is zero or `value`.
  static bool pack(const Word* __restrict mask, Word value, Word* __restrict packed) {
    Word bits[kLanes] = {}, differences[kLanes] = {};
    for (int line = 0; line < kLines; ++line, mask += kLanes) {
      const auto bit = static_cast<Word>(Word{1} << line);
#pragma GCC unroll 1
      for (int lane = 0; lane < kLanes; ++lane) {
        const auto is_set = static_cast<Word>(-Word{mask[lane] != 0});
        bits[lane] |= is_set & bit;
        differences[lane] |= mask[lane] ^ (is_set & value);
      }
    }
    std::memcpy(packed, bits, sizeof bits);
    return std::all_of(differences, differences + kLanes, [](Word each) { return each == 0; });
  }

  static void unpack(const Word* __restrict packed, Word value, Word* __restrict mask) {
    for (int line = 0; line < kLines; ++line, mask += kLanes) {
      const auto bit = static_cast<Word>(Word{1} << line);
#pragma GCC unroll 1
      for (int lane = 0; lane < kLanes; ++lane) mask[lane] = packed[lane] & bit ? value : 0;
    }
  }
};

// Calls `visit(a block of the mask, its packed line)`. The last block is padded with zeros.
template <class Word, class Visit>
void for_each_mask_block(Address mask, int64_t bytes, Address packed, bool writes_mask, const Visit& visit) {
  using Block = MaskBlock<Word>;
  const int64_t whole = bytes / Block::kBytes;
  const auto block_at = [&](int64_t i) {
    return reinterpret_cast<Word*>(mask) + i * Block::kLines * Block::kLanes;
  };
  const auto line_at = [&](int64_t i) { return reinterpret_cast<Word*>(packed) + i * Block::kLanes; };
  const auto run_task = [&](size_t task) {
    const int64_t first = static_cast<int64_t>(task) * kBlocksInTask;
    for (int64_t i = first; i < std::min(first + kBlocksInTask, whole); ++i) visit(block_at(i), line_at(i));
  };
  parallel_for(static_cast<size_t>((whole + kBlocksInTask - 1) / kBlocksInTask), bytes, run_task, {});

  const auto rest = static_cast<size_t>(bytes % Block::kBytes);
  if (rest == 0) return;
  Word last[Block::kLines * Block::kLanes] = {};
  if (!writes_mask) std::memcpy(last, block_at(whole), rest);
  visit(last, line_at(whole));
  if (writes_mask) std::memcpy(block_at(whole), last, rest);
}

template <class Visit>
auto with_word_of(MaskLayout layout, const Visit& visit) {
  if (layout.element_bytes == 2) return visit(uint16_t{});
  if (layout.element_bytes == 4) return visit(uint32_t{});
  if (layout.element_bytes == 8) return visit(uint64_t{});
  throw ValueError(concat("a mask has elements of ", layout.element_bytes, " bytes; expected 2, 4 or 8"));
}

}  // namespace

int64_t MaskLayout::packed_bytes() const {
  const int64_t block_bytes = 8 * element_bytes * kPackedLineBytes;
  return (bytes + block_bytes - 1) / block_bytes * kPackedLineBytes;
}

std::optional<uint64_t> pack_mask(Address mask, MaskLayout layout, Address packed) {
  return with_word_of(layout, [&](auto zero) -> std::optional<uint64_t> {
    using Word = decltype(zero);
    const auto* const begin = reinterpret_cast<const Word*>(mask);
    const Word* const end = begin + layout.bytes / layout.element_bytes;
    const Word* const first = std::find_if(begin, end, [](Word each) { return each != 0; });
    const Word value = first == end ? zero : *first;
    std::atomic<bool> is_mask = true;
    for_each_mask_block<Word>(mask, layout.bytes, packed, false, [&](const Word* block, Word* line) {
      if (!MaskBlock<Word>::pack(block, value, line)) is_mask = false;
    });
    return is_mask ? std::optional<uint64_t>(value) : std::nullopt;
  });
}

void unpack_mask(Address packed, MaskLayout layout, uint64_t value, Address mask) {
  with_word_of(layout, [&](auto zero) {
    using Word = decltype(zero);
    for_each_mask_block<Word>(mask, layout.bytes, packed, true, [&](Word* block, const Word* line) {
      MaskBlock<Word>::unpack(line, static_cast<Word>(value), block);
    });
  });
}

}  // namespace stepkit::cpu
