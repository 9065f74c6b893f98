// Packs a dropout mask into one bit for each element. A *mask* is memory in which each element is either zero
// or one other value.
#pragma once

#include <optional>

#include "core/elements.h"

namespace stepkit::cpu {

struct MaskLayout {
  int64_t bytes;
  int element_bytes;  // 2, 4 or 8

  int64_t packed_bytes() const;
};

// Returns the bits of the value that is not zero; nothing if the memory is not a mask.
std::optional<uint64_t> pack_mask(Address mask, MaskLayout layout, Address packed);
// Writes `value` wherever the mask was not zero, and zero elsewhere.
void unpack_mask(Address packed, MaskLayout layout, uint64_t value, Address mask);

}  // namespace stepkit::cpu
