#include "cpu/machine.h"

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>

#include "core/errors.h"

namespace stepkit::cpu {
namespace {

std::atomic<const Loops*> chosen_loops = nullptr;
std::atomic<int> forced_stores = -1;

std::vector<const Loops*> supported_loops() {
  std::vector<const Loops*> found{&baseline_loops};
#ifdef __x86_64__
  // Every processor with AVX2 and FMA also has F16C.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return found;
  found.push_back(&avx2_loops);
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    found.push_back(&avx512_loops);
  }
#endif
  return found;
}

// On these Xeons a streaming store holds one of a core's few fill buffers all the way to memory.
bool streaming_is_slow() {
#ifdef __x86_64__
  return __builtin_cpu_is("intel") && __builtin_cpu_supports("avx512f") &&
         !__builtin_cpu_supports("avx512vbmi");
#else
  return false;
#endif
}

}  // namespace

const Loops& loops() {
  if (!chosen_loops) {
    const char* cap = std::getenv("STEPKIT_CPU_ISA");
    cap_isa(cap && *cap ? cap : "avx512");
  }
  return *chosen_loops;
}

std::vector<std::string> supported_isas() {
  std::vector<std::string> names;
  for (const Loops* found : supported_loops()) names.emplace_back(found->isa);
  return names;
}

void cap_isa(const std::string& name) {
  if (name != "baseline" && name != "avx2" && name != "avx512") {
    throw ValueError(concat("STEPKIT_CPU_ISA is '", name, "'; expected baseline, avx2 or avx512"));
  }
  const std::vector<const Loops*> found = supported_loops();
  const auto named = std::find_if(found.begin(), found.end(), [&](const Loops* l) { return name == l->isa; });
  chosen_loops = named == found.end() ? found.back() : *named;
}

int64_t cache_bytes() {
#ifdef _SC_LEVEL3_CACHE_SIZE
  static const int64_t reported = sysconf(_SC_LEVEL3_CACHE_SIZE);
  if (reported > 0) return reported;
#endif
  return 32 << 20;
}

Stores stores_for(int64_t bytes) {
  if (const int forced = forced_stores; forced >= 0) return static_cast<Stores>(forced);
  // Large servers report a cache that many cores or tenants share.
  if (bytes < std::min<int64_t>(cache_bytes(), 32 << 20)) return Stores::kCached;
  return streaming_is_slow() ? Stores::kMixed : Stores::kStreaming;
}

void force_stores(int kind) { forced_stores = kind; }

}  // namespace stepkit::cpu
