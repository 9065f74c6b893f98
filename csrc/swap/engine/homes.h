// Host memory that the program can compute on, for buffers that must stay usable while they are off the
// device.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "swap/trace.h"

namespace stepkit::swap {

// Contiguous, and aligned to 512 bytes. It may outlive everything else here, and be dropped by any thread.
using Home = std::shared_ptr<char>;

// Getting such memory is slow, and the same sizes come back every step, so a dropped home is kept for its
// size.
class Homes {
 public:
  // `map` gets more from the system.
  Home take(Bytes bytes, const std::function<Home(Bytes)>& map);
  Bytes capacity() const { return capacity_; }

 private:
  struct Spare {
    std::mutex mutex;
    std::map<Bytes, std::vector<Home>> by_size;
  };
  Home cut(Bytes bytes, const std::function<Home(Bytes)>& map);

  std::shared_ptr<Spare> spare_ = std::make_shared<Spare>();
  std::multimap<Bytes, Home> offcuts_;
  Bytes capacity_ = 0;
};

}  // namespace stepkit::swap
