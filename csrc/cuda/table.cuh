// How a list of arrays reaches a kernel: as a table that is itself a kernel argument. Nothing is uploaded and
// nothing has to outlive the launch, so launches can be captured in a graph.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/batch.h"
#include "core/errors.h"

namespace stepkit::cuda {

inline constexpr int kThreads = 256;
inline constexpr int kWarp = 32;
// Each thread issues this many 16-byte loads before it uses the first, which makes a tile 16 KB.
inline constexpr int kLoads = 4;
inline constexpr int kPackBytes = 16;
// With those loads in flight, this many resident blocks saturate the memory system.
inline constexpr int kBlocksPerMultiprocessor = 4;
// Where packs cannot be used, this many single elements instead.
inline constexpr int kNarrowLoads = 8;
inline constexpr int kStridedTile = kThreads * kNarrowLoads;

// A part of one array.
struct Tile {
  int entry;
  int64_t begin;
  int count;
};

template <int kCapacity, bool kHasTargets>
struct Table {
  Address src[kCapacity];
  Address dst[kHasTargets ? kCapacity : 1];
  int64_t count[kCapacity];
  uint32_t first_tile[kCapacity + 1];
  int size;

  __host__ __device__ uint32_t tiles() const { return first_tile[size]; }

  __device__ __forceinline__ int entry_of(uint32_t tile) const {
    int low = 0;
    for (int high = size; high - low > 1;) {
      const int middle = (low + high) / 2;
      if (first_tile[middle] <= tile) {
        low = middle;
      } else {
        high = middle;
      }
    }
    return low;
  }

  __device__ __forceinline__ Tile locate(int entry, uint32_t tile, int tile_size) const {
    const int64_t begin = static_cast<int64_t>(tile - first_tile[entry]) * tile_size;
    const int64_t left = count[entry] - begin;
    return {entry, begin, left < tile_size ? static_cast<int>(left) : tile_size};
  }

  void clear() { size = 0, first_tile[0] = 0; }

  // Returns false if the table is full. `parts` is 2 where a complex number counts as two elements.
  bool add(const Batch&, const Segment& s, int parts, int tile_size) {
    const int64_t total = tiles() + (s.count * parts - 1) / tile_size + 1;
    if (size == kCapacity || total > INT32_MAX) return false;
    src[size] = s.src;
    if constexpr (kHasTargets) dst[size] = s.dst;
    count[size] = s.count * parts;
    first_tile[++size] = static_cast<uint32_t>(total);
    return true;
  }
};

// The byte offsets of one element.
struct Offsets {
  Address dst;
  Address src;
};

struct StridedTable : Table<96, true> {
  static constexpr int kMostDims = 320;
  Dim dims[kMostDims];
  uint16_t first_dim[96 + 1];

  __device__ __forceinline__ Offsets offsets(int entry, int64_t index) const {
    // 64-bit division takes several times as long.
    return count[entry] <= UINT32_MAX ? walk(entry, static_cast<uint32_t>(index))
                                      : walk(entry, static_cast<uint64_t>(index));
  }

  void clear() { Table::clear(), first_dim[0] = 0; }

  bool add(const Batch& batch, const Segment& s, int parts, int tile_size) {
    Dim* next = dims + first_dim[size];
    if (first_dim[size] + s.ndim + 2 > kMostDims || !Table::add(batch, s, parts, tile_size)) return false;
    if (parts == 2) *next++ = {2, item_size(s.dst_type) / 2, item_size(s.src_type) / 2};
    if (s.dense()) *next++ = {s.count, item_size(s.dst_type), item_size(s.src_type)};
    next = std::copy_n(batch.dims(s), s.ndim, next);
    first_dim[size] = static_cast<uint16_t>(next - dims);
    return true;
  }

 private:
  template <class Index>
  __device__ __forceinline__ Offsets walk(int entry, Index index) const {
    Offsets at{0, 0};
    const int last = first_dim[entry + 1] - 1;
    for (int i = first_dim[entry]; i <= last; ++i) {
      const Index outer = i == last ? 0 : index / static_cast<Index>(dims[i].size);
      const Address position = index - outer * static_cast<Index>(dims[i].size);
      at.dst += position * static_cast<Address>(dims[i].dst_stride);
      at.src += position * static_cast<Address>(dims[i].src_stride);
      index = outer;
    }
    return at;
  }
};

// Segments that one kernel can take together.
struct Group {
  DType dst_type;
  DType src_type;
  bool dense;

  bool operator==(const Group& other) const {
    return dst_type == other.dst_type && src_type == other.src_type && dense == other.dense;
  }
};

// Dense, with every element at a multiple of its size.
inline bool packable(const Segment& s) {
  const auto aligned = [](Address address, DType dtype) {
    return (address & static_cast<Address>(item_size(component(dtype)) - 1)) == 0;
  };
  return s.dense() && aligned(s.dst, s.dst_type) && aligned(s.src, s.src_type);
}

// The segments of one group, in list order.
template <class GroupOf>
struct Members {
  const Batch& batch;
  GroupOf group_of;
  Group group;
  size_t count;

  // Calls launch(table) each time a table is full, and for the rest. Each of `extras` maps a segment to a
  // further argument of the table's add.
  template <class T, class Launch, class... Extras>
  void fill(int tile_size, bool split_complex, Launch launch, Extras... extras) const {
    T table;
    table.clear();
    for (const Segment& s : batch.segments()) {
      if (!(group_of(s) == group)) continue;
      const int parts = split_complex ? components(s.dst_type) : 1;
      if (table.add(batch, s, parts, tile_size, extras(s)...)) continue;
      if (table.size > 0) launch(table);
      table.clear();
      if (!table.add(batch, s, parts, tile_size, extras(s)...)) {
        throw ValueError(concat("an array of ", s.count, " elements is too large for one GPU"));
      }
    }
    launch(table);
  }

  // The driver copies a whole table on every launch, so a short list takes a small one. Rare kernels come
  // with the smallest only, which shortens the build.
  template <bool kHasTargets, bool kCommon, class Launch>
  void fill_dense(int tile_size, Launch launch) const {
    if constexpr (kCommon) {
      if (count > 512) return fill<Table<1024, kHasTargets>>(tile_size, true, launch);
      if (count > 128) return fill<Table<512, kHasTargets>>(tile_size, true, launch);
    }
    fill<Table<128, kHasTargets>>(tile_size, true, launch);
  }
};
static_assert(sizeof(Table<1024, true>) < 32000, "a kernel's arguments may take 32,764 bytes");

// What group_of returns for a segment that is to be left out.
inline constexpr Group kNoGroup{DType::kNone, DType::kNone, false};

// Calls visit(members) for each group that has any, in order of first appearance.
template <class GroupOf, class Visit>
void for_each_group(const Batch& batch, GroupOf group_of, Visit visit) {
  std::vector<Members<GroupOf>> groups;
  for (const Segment& s : batch.segments()) {
    const Group group = group_of(s);
    if (group == kNoGroup) continue;
    const auto known =
        std::find_if(groups.begin(), groups.end(), [&](const auto& m) { return m.group == group; });
    if (known == groups.end()) {
      groups.push_back({batch, group_of, group, 1});
    } else {
      ++known->count;
    }
  }
  for (const auto& members : groups) visit(members);
}

}  // namespace stepkit::cuda
