// Errors that reach Python under the same names. std::runtime_error becomes RuntimeError.
#pragma once

#include <sstream>
#include <stdexcept>
#include <string>

namespace stepkit {

struct TypeError : std::logic_error {
  using std::logic_error::logic_error;
};

struct ValueError : std::invalid_argument {
  using std::invalid_argument::invalid_argument;
};

// An array whose memory the kernels cannot address: sparse, distributed, or on another kind of device.
struct UnreadableError : TypeError {
  using TypeError::TypeError;
};

// An array on a GPU that this build or this driver cannot use.
struct UnreachableError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

struct MixedDevicesError : ValueError {
  using ValueError::ValueError;
};

struct OverlapError : ValueError {
  using ValueError::ValueError;
};

struct MemoryError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Becomes the OSError for its errno.
struct FileError : std::runtime_error {
  FileError(int number, const std::string& action, const std::string& place)
      : runtime_error(action), code(number), path(place) {}
  int code;
  std::string path;
};

template <class... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

}  // namespace stepkit
