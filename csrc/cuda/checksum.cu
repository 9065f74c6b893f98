// Finds the pieces of some memory that have changed, without the host waiting.
#include "core/checksum.h"
#include "cuda/runtime.h"

namespace stepkit::cuda {
namespace {

using namespace checksum;

constexpr int kThreads = 128, kWarpLanes = 32, kCellsAtOnce = 8;

// Every thread of the block gets the result.
__device__ __forceinline__ uint64_t sum_over_block(uint64_t value) {
  __shared__ uint64_t warps[kThreads / kWarpLanes];
  for (unsigned apart = kWarpLanes / 2; apart > 0; apart /= 2)
    value += __shfl_down_sync(0xffffffff, value, apart);
  if (threadIdx.x % kWarpLanes == 0) warps[threadIdx.x / kWarpLanes] = value;
  __syncthreads();
  uint64_t total = 0;
  for (const uint64_t part : warps) total += part;
  return total;
}

// One block for each piece, so blocks need nothing from each other. A piece that has changed is copied to
// `host`, or sets `differs`. With neither, the checksums are stored.
__global__ void check_pieces_strided(const Address device, const int64_t bytes, const Address checksums,
                                     const Address host, const Address differs) {
  const int64_t start = blockIdx.x * kPieceBytes;
  const int64_t size = bytes - start < kPieceBytes ? bytes - start : kPieceBytes;
  const auto* const source = reinterpret_cast<const unsigned char*>(device) + start;
  // Memory that is not aligned, which is rare, is read and written a byte at a time.
  const int64_t whole_cells = (device | host) % kCellBytes == 0 ? size / kCellBytes : 0;
  uint64_t sum = 0;
  int64_t cell = threadIdx.x;
  // A thread loads several cells before it uses any, so that it waits for memory only once for them all.
  for (; cell + (kCellsAtOnce - 1) * kThreads < whole_cells; cell += kCellsAtOnce * kThreads) {
    Cell loaded[kCellsAtOnce];
#pragma unroll
    for (int i = 0; i < kCellsAtOnce; ++i)
      loaded[i] = reinterpret_cast<const Cell*>(source)[cell + i * kThreads];
#pragma unroll
    for (int i = 0; i < kCellsAtOnce; ++i) sum += hash(loaded[i], cell + i * kThreads);
  }
  for (; cell * kCellBytes < size; cell += kThreads) {
    const int64_t at = cell * kCellBytes;
    sum += hash(cell < whole_cells ? *reinterpret_cast<const Cell*>(source + at)
                                   : load_bytewise(source + at, size - at),
                cell);
  }
  sum = sum_over_block(sum);
  uint64_t& stored = reinterpret_cast<uint64_t*>(checksums)[blockIdx.x];
  if (!host && !differs && threadIdx.x == 0) stored = sum;
  if (differs && threadIdx.x == 0 && stored != sum) *reinterpret_cast<int*>(differs) = 1;
  if (!host || stored == sum) return;
  auto* const target = reinterpret_cast<unsigned char*>(host) + start;
  for (cell = threadIdx.x; cell < whole_cells; cell += kThreads)
    reinterpret_cast<Cell*>(target)[cell] = reinterpret_cast<const Cell*>(source)[cell];
  for (int64_t at = whole_cells * kCellBytes + threadIdx.x; at < size; at += kThreads)
    target[at] = source[at];
}

void check_pieces(Address device, int64_t bytes, Address checksums, Address host, Address differs,
                  Queue queue) {
  const DeviceScope scope(queue.device);
  launch(check_pieces_strided, static_cast<unsigned>(count_pieces(bytes)), kThreads, queue.stream, device,
         bytes, checksums, host, differs);
}

}  // namespace

void take_checksums(Address device, int64_t bytes, Address checksums, Queue queue) {
  check_pieces(device, bytes, checksums, 0, 0, queue);
}

void compare_checksums(Address device, int64_t bytes, Address checksums, Address differs, Queue queue) {
  check_pieces(device, bytes, checksums, 0, differs, queue);
}

void copy_changed_pieces(Address host, Address device, int64_t bytes, Address checksums, Queue queue) {
  check_pieces(device, bytes, checksums, host, 0, queue);
}

}  // namespace stepkit::cuda
