#include "cuda/driver.h"

#include <cuda.h>
#include <dlfcn.h>
#include <link.h>

#include <atomic>

#include "core/errors.h"

namespace stepkit::cuda {
namespace {

constexpr const char* kLibrary = "libcuda.so.1";

struct Driver {
  void* library;

#define STEPKIT_DRIVER_CALL(call) \
  decltype(&::call) call = reinterpret_cast<decltype(&::call)>(dlsym(library, #call))
  STEPKIT_DRIVER_CALL(cuDriverGetVersion);
  STEPKIT_DRIVER_CALL(cuInit);
  STEPKIT_DRIVER_CALL(cuGetErrorName);
  STEPKIT_DRIVER_CALL(cuDeviceGetName);
  STEPKIT_DRIVER_CALL(cuDeviceGetAttribute);
  STEPKIT_DRIVER_CALL(cuDeviceTotalMem_v2);
  STEPKIT_DRIVER_CALL(cuCtxGetCurrent);
  STEPKIT_DRIVER_CALL(cuCtxSetCurrent);
  STEPKIT_DRIVER_CALL(cuCtxGetDevice);
  STEPKIT_DRIVER_CALL(cuDeviceGetCount);
  STEPKIT_DRIVER_CALL(cuDevicePrimaryCtxGetState);
#undef STEPKIT_DRIVER_CALL
};

unsigned long long libraries_ever_loaded() {
  unsigned long long count = 0;
  dl_iterate_phdr(
      [](dl_phdr_info* info, size_t, void* out) {
        *static_cast<unsigned long long*>(out) = info->dlpi_adds;
        return 1;
      },
      &count);
  return count;
}

// Null until something else in the process has loaded the driver.
const Driver* loaded_driver() {
  static std::atomic<const Driver*> found = nullptr;
  // A dlopen that fails searches the disk, so it is repeated only after some library has been loaded.
  static std::atomic<unsigned long long> searched_at = 0;
  if (const Driver* driver = found) return driver;
  const unsigned long long now = libraries_ever_loaded();
  if (searched_at == now) return found;
  if (void* library = dlopen(kLibrary, RTLD_NOW | RTLD_NOLOAD)) {
    static const Driver driver{library};
    found = &driver;
  }
  searched_at = now;
  return found;
}

}  // namespace

int driver_version() {
  const Driver* driver = dlopen(kLibrary, RTLD_NOW) ? loaded_driver() : nullptr;
  int version = 0;
  return driver && driver->cuDriverGetVersion(&version) == CUDA_SUCCESS ? version : 0;
}

std::vector<Card> list_cards() {
  const Driver& driver = *loaded_driver();
  const auto check = [&](CUresult status) {
    if (status == CUDA_SUCCESS) return;
    const char* name = nullptr;
    driver.cuGetErrorName(status, &name);
    throw std::runtime_error(
        concat(status == CUDA_ERROR_NO_DEVICE ? "the driver finds no card" : "the driver cannot start", " (",
               name ? name : std::to_string(status), ")"));
  };
  check(driver.cuInit(0));
  int count = 0;
  check(driver.cuDeviceGetCount(&count));
  std::vector<Card> cards;
  for (Device device = 0; device < count; ++device) {
    Card& card = cards.emplace_back();
    char name[256] = {};
    check(driver.cuDeviceGetName(name, sizeof name - 1, device));
    card.name = name;
    check(driver.cuDeviceGetAttribute(&card.major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device));
    check(driver.cuDeviceGetAttribute(&card.minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device));
    check(driver.cuDeviceTotalMem_v2(&card.memory_bytes, device));
  }
  return cards;
}

// Until the driver is started, its calls fail and do nothing else.

void* current_context() {
  const Driver* driver = loaded_driver();
  CUcontext context = nullptr;
  return driver && driver->cuCtxGetCurrent(&context) == CUDA_SUCCESS ? context : nullptr;
}

void set_current_context(void* context) {
  if (const Driver* driver = loaded_driver()) driver->cuCtxSetCurrent(static_cast<CUcontext>(context));
}

Device context_device() {
  const Driver* driver = loaded_driver();
  CUdevice device = 0;
  return driver && driver->cuCtxGetDevice(&device) == CUDA_SUCCESS ? device : kCpu;
}

Device device_in_use() {
  if (const Device current = context_device(); current != kCpu) return current;
  const Driver* driver = loaded_driver();
  int count = 0;
  if (!driver || driver->cuDeviceGetCount(&count) != CUDA_SUCCESS) return kCpu;
  for (Device device = 0; device < count; ++device) {
    unsigned flags = 0;
    int active = 0;
    if (driver->cuDevicePrimaryCtxGetState(device, &flags, &active) == CUDA_SUCCESS && active) return device;
  }
  return kCpu;
}

}  // namespace stepkit::cuda
