// Small CUDA programs, right and wrong, for the emulator to tell apart. Prints a line for each.
#include <cstdio>
#include <numeric>
#include <vector>

#include "cuda/runtime.h"

using namespace stepkit::cuda;

extern "C" const char* stepkit_emulator_begin_capture(int device, Stream stream);
extern "C" const char* stepkit_emulator_end_capture(int device, Stream stream, size_t* graph);

namespace {

constexpr Stream kFirst = 10, kSecond = 11;
constexpr unsigned kAll = 0xffffffff;

__global__ void reverse(int* data, bool has_barrier) {
  __shared__ int shared[128];
  shared[threadIdx.x] = data[threadIdx.x];
  if (has_barrier) __syncthreads();
  data[threadIdx.x] = shared[127 - threadIdx.x];
}

__global__ void split_barrier(int*) {
  if (threadIdx.x < 64) {
    __syncthreads();
  } else {
    __syncthreads();
  }
}

// Each half of a warp names its lanes by a mask, and the lanes from `count` on exit first.
__global__ void trade(int* data, unsigned low_mask, unsigned high_mask, int apart, unsigned count) {
  if (threadIdx.x >= count) return;
  data[threadIdx.x] = __shfl_xor_sync(threadIdx.x & 16 ? high_mask : low_mask, data[threadIdx.x], apart);
}

__global__ void add_to_next_block(int* data) { data[blockIdx.x + 1] = data[blockIdx.x] + 1; }
__global__ void times_two_plus(int* data, int term) { data[0] = 2 * data[0] + term; }

template <class Program, class Expected>
void run(const char* name, Program program, Expected expected) {
  std::vector<int> data(128);
  std::iota(data.begin(), data.end(), 0);
  std::string verdict = "right";
  try {
    program(data.data());
    check(cudaDeviceSynchronize(), "finish");
    for (int i = 0; i < 128; ++i) verdict = data[i] == expected(i) ? verdict : "wrong";
  } catch (const std::runtime_error& error) {
    verdict = error.what();
  }
  std::printf("%s: %s\n", name, verdict.c_str());
}

template <class Call>
void capture(const char* name, Call call) {
  size_t graph;
  stepkit_emulator_begin_capture(0, kFirst);
  call();
  const char* error = stepkit_emulator_end_capture(0, kFirst, &graph);
  std::printf("%s: %s\n", name, error ? error : "right");
}

void run_kernels() {
  for (const bool has_barrier : {true, false}) {
    run(
        has_barrier ? "barrier" : "no barrier",
        [&](int* data) { launch(reverse, 1, 128, kFirst, data, has_barrier); },
        [](int i) { return 127 - i; });
  }
  run(
      "two barriers", [](int* data) { launch(split_barrier, 1, 128, kFirst, data); },
      [](int i) { return i; });
  const auto shuffle = [](const char* name, unsigned low, unsigned high, int apart, unsigned count) {
    run(
        name, [&](int* data) { launch(trade, 1, 128, kFirst, data, low, high, apart, count); },
        [&](int i) { return i < static_cast<int>(count) ? i ^ apart : i; });
  };
  shuffle("whole warps", kAll, kAll, 16, 128);
  shuffle("half warps", 0xffff, 0xffff0000, 8, 112);
  shuffle("a source outside the mask", 0xffff, 0xffff0000, 16, 128);
  shuffle("a source that has exited", kAll, kAll, 16, 112);
  shuffle("a lane outside its own mask", 0xffff, 0xffff, 8, 128);
  shuffle("masks that differ", kAll, 0xffff0000 | 1, 8, 128);
  run(
      "blocks that count on their order",
      [](int* data) {
        std::fill_n(data, 128, 0);
        launch(add_to_next_block, 127, 1, kFirst, data);
      },
      [](int i) { return i; });
}

void run_streams() {
  const auto in_order = [](int i) { return i == 0 ? 2 * 1 + 5 : i; };
  const auto two_kernels = [&](const char* name, Stream first, Stream second, bool follows) {
    run(
        name,
        [&](int* data) {
          launch(times_two_plus, 1, 1, first, data, 1);
          if (follows) order_after({0, second}, first);
          launch(times_two_plus, 1, 1, second, data, 5);
          synchronize_stream({0, first});
        },
        in_order);
  };
  two_kernels("one stream", kFirst, kFirst, false);
  two_kernels("an event between streams", kFirst, kSecond, true);
  two_kernels("no event between streams", kFirst, kSecond, false);
  two_kernels("the legacy and a per-thread stream", 2, 0, false);
  run(
      "the host does not wait",
      [](int* data) {
        launch(times_two_plus, 1, 1, kFirst, data, 1);
        data[1] = data[0];
      },
      [](int i) { return i == 0 ? 1 : i; });
}

void run_captures() {
  cudaEvent_t earlier;
  cudaEventCreateWithFlags(&earlier, cudaEventDefault);
  cudaEventRecord(earlier, handle(kSecond));
  void* memory;
  capture("a fork that is joined", [] {
    order_after({0, kSecond}, kFirst);
    launch(split_barrier, 1, 1, kSecond, static_cast<int*>(nullptr));
    order_after({0, kFirst}, kSecond);
  });
  capture("a fork that is not", [] {
    order_after({0, kSecond}, kFirst);
    launch(split_barrier, 1, 1, kSecond, static_cast<int*>(nullptr));
  });
  capture("waiting for the stream", [] { cudaStreamSynchronize(handle(kFirst)); });
  capture("waiting for the device", [] { cudaDeviceSynchronize(); });
  capture("allocating", [&] { cudaMalloc(&memory, 1); });
  capture("pinning", [&] { cudaHostAlloc(&memory, 1, 0); });
  capture("querying an event", [&] { cudaEventQuery(earlier); });
  capture("following an event from outside", [&] { cudaStreamWaitEvent(handle(kFirst), earlier, 0); });
}

}  // namespace

int main() {
  const DeviceScope scope(0);
  run_kernels();
  run_streams();
  run_captures();
}
