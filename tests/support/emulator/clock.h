// A model of time, for simulations. While it is on, the host and each stream have a clock of their own. The
// host's runs at the pace of real time, but stands still during work that a card would do in its place.
#pragma once

#include <cstdint>
#include <optional>

namespace emulator {

// As `Speeds` in emulated.py, which explains them.
struct Speeds {
  double host_share, call_ns, kernel_ns, block_ns, link_bytes_per_ns, memory_bytes_per_ns;
};

// Nothing while the model is off, and then the host's clock is the real one.
const std::optional<Speeds>& speeds();
void set_speeds(std::optional<Speeds> given);

int64_t real_ns();
int64_t host_ns();
// Does nothing if that moment has passed.
void host_waits_until(int64_t ns);
// These nest.
void pause_host();
void resume_host();

}  // namespace emulator
