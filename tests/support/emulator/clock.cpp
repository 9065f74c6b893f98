#include "clock.h"

#include <time.h>

#include <algorithm>
#include <mutex>

namespace emulator {
namespace {

std::mutex& mutex = *new std::mutex;  // never destroyed, because a tier may outlive static objects
std::optional<Speeds> model;
int64_t modelled_ns = 0, last_real_ns = 0;
int pauses = 0;

// Brings the host's clock up to date, and then makes a change.
template <class Change>
int64_t advance(Change change) {
  if (!model) return real_ns();
  const std::lock_guard lock(mutex);
  const int64_t now = real_ns();
  if (pauses == 0)
    modelled_ns += static_cast<int64_t>(model->host_share * static_cast<double>(now - last_real_ns));
  last_real_ns = now;
  change();
  return modelled_ns;
}

}  // namespace

int64_t real_ns() {
  timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1'000'000'000 + now.tv_nsec;
}

const std::optional<Speeds>& speeds() { return model; }

void set_speeds(std::optional<Speeds> given) {
  modelled_ns = std::max(modelled_ns, last_real_ns = real_ns());
  model = given, pauses = 0;
}

int64_t host_ns() {
  return advance([] {});
}
void host_waits_until(int64_t ns) {
  advance([&] { modelled_ns = std::max(modelled_ns, ns); });
}
void pause_host() {
  advance([] { ++pauses; });
}
void resume_host() {
  advance([] { pauses = std::max(pauses - 1, 0); });
}

}  // namespace emulator

// emulator.cmake has the linker put this in the place of std::chrono::steady_clock::now.
extern "C" int64_t __wrap__ZNSt6chrono3_V212steady_clock3nowEv() { return emulator::host_ns(); }
