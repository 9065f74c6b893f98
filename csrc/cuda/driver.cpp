#include "cuda/driver.h"

#include <cuda.h>
#include <dlfcn.h>
#include <link.h>

#include <atomic>

#include "cuda/device.h"

namespace stepkit::cuda {
namespace {

struct Driver {
  void* library;

#define STEPKIT_DRIVER_CALL(call) \
  decltype(&::call) call = reinterpret_cast<decltype(&::call)>(dlsym(library, #call))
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
  if (void* library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD)) {
    static const Driver driver{library};
    found = &driver;
  }
  searched_at = now;
  return found;
}

}  // namespace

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
