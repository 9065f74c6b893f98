// A CPU dropout mask, packed while its call runs. See stepkit/torch/_budget/masks.py.
#pragma once

#include "cpu/masks.h"
#include "torch/storage_memory.h"

namespace stepkit::torch {

// A plan has room for the packed mask only once the call has returned. Until then it is in malloc's memory.
struct PackedMask {
  // Nothing if the memory is not a mask.
  static std::optional<PackedMask> of(const StorageMemory& memory, int element_bytes) {
    if (element_bytes != 2 && element_bytes != 4 && element_bytes != 8) return std::nullopt;
    const cpu::MaskLayout layout{memory.bytes, element_bytes};
    std::vector<uint64_t> bits(static_cast<size_t>(layout.packed_bytes()) / sizeof(uint64_t));
    const std::optional<uint64_t> value = cpu::pack_mask(reinterpret_cast<Address>(memory.data), layout,
                                                         reinterpret_cast<Address>(bits.data()));
    if (!value) return std::nullopt;
    return PackedMask{layout, *value, std::move(bits)};
  }
  void copy_to(const StorageMemory& memory) const {
    std::memcpy(memory.data, bits.data(), bits.size() * sizeof(uint64_t));
  }

  cpu::MaskLayout layout;
  uint64_t value;
  std::vector<uint64_t> bits;
};

}  // namespace stepkit::torch
