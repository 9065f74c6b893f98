// Counts the basic blocks of native code that have run, as a measure of work that no clock disturbs.
// emulator.cmake has the compiler call the first function at the start of each.
#include <cstdint>

namespace {
uint64_t blocks = 0;  // threads may lose each other's counts, which does not matter
}

extern "C" __attribute__((no_sanitize("address", "undefined"))) void __sanitizer_cov_trace_pc() { ++blocks; }

extern "C" __attribute__((visibility("default"))) uint64_t stepkit_emulator_blocks_run() { return blocks; }
