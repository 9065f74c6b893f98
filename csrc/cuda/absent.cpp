// Stands in for this whole directory in a build without CUDA.
#include <stdexcept>

#include "cuda/device.h"
#include "cuda/event.h"
#include "cuda/kernels.h"

namespace stepkit::cuda {
namespace {

constexpr const char* kReason = "stepkit was built without CUDA";

[[noreturn]] void absent() {
  throw std::runtime_error(std::string(kReason) + ". Install it again with nvcc 12.1 or later on the PATH");
}

}  // namespace

std::string build() { return ""; }
Device device_in_use() { return kCpu; }
void release_cached_memory() {}

const Inventory& inventory() {
  static const Inventory none{0, {}, kReason};
  return none;
}

double memory_bytes_per_ms(Device) { absent(); }
void synchronize_device(Device) { absent(); }
void synchronize_stream(Queue) { absent(); }
void order_after(Queue, Stream) { absent(); }
void push_range(const char*) { absent(); }
void pop_range() { absent(); }
void flush_cache(Queue) { absent(); }
void hold(Queue, double) { absent(); }

Stream create_stream(Device) { absent(); }
void destroy_stream(Queue) {}
Address pin(size_t, Device) { absent(); }
void unpin(Address, Device) {}
void copy_async(Address, Address, size_t, Queue) { absent(); }
void take_checksums(Address, int64_t, Address, Queue) { absent(); }
void compare_checksums(Address, int64_t, Address, Address, Queue) { absent(); }
void copy_changed_pieces(Address, Address, int64_t, Address, Queue) { absent(); }

void apply(const AnyWork&, Queue) { absent(); }
void exchange(const Batch<2>&, const uint32_t*, const Exchange&, Queue) { absent(); }
void update_adamw(const Batch<2>&, const adamw::Parameter*, Address, Address, Queue) { absent(); }
void norm(const Batch<1>&, const Norm&, Address, Address, Queue) { absent(); }
double reduce(const Batch<1>&, const Reduction&, Queue) { absent(); }

Event::~Event() = default;
void Event::record(Queue) { absent(); }
bool Event::record_unless_capturing(Queue) { absent(); }
bool Event::done() const { absent(); }
void Event::wait() const { absent(); }
void Event::block_stream(Stream) const { absent(); }
double Event::ms_since(const Event&) const { absent(); }

struct EventReader::State {};
EventReader::EventReader(Device) { absent(); }
EventReader::~EventReader() = default;
std::optional<double> EventReader::ms_between(const Event&, const Event&) const { absent(); }

}  // namespace stepkit::cuda
