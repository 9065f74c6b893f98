// One space, in stripes that go to several files in turn. Linux lets only one thread at a time write to a
// file.
#pragma once

#include <algorithm>
#include <deque>

#include "memory/spill_file.h"

namespace stepkit::memory {

// A *lane* is one of the files.
class StripedFile {
 public:
  StripedFile(const std::string& directory, int lanes) : stripe_(lanes > 1 ? 256 << 10 : int64_t{1} << 60) {
    while (lanes-- > 0) files_.emplace_back(directory);
  }
  // Forked children, such as data loaders, never read the files, but their descriptors would keep the space.
  ~StripedFile() { truncate(0); }

  size_t lanes() const { return files_.size(); }

  // Copies one lane's part of a range, and returns the bytes copied. Unless it `may_wait`, a read leaves out
  // what has to come from the disk. Several threads may call it at once.
  int64_t copy_lane(size_t lane, bool writes, int64_t offset, Address memory, int64_t bytes,
                    bool may_wait) const {
    const SpillFile& file = files_[lane];
    int64_t copied = 0;
    for (int64_t done = 0, size = 0; done < bytes; done += size) {
      size = std::min(bytes - done, stripe_ - (offset + done) % stripe_);
      if (static_cast<size_t>((offset + done) / stripe_) % lanes() != lane) continue;
      const int64_t place = bytes_in(lane, offset + done);
      const Address data = memory + static_cast<Address>(done);
      if (writes || may_wait) {
        writes ? file.write(place, data, size) : file.read(place, data, size);
      } else if (!file.read_if_cached(place, data, size)) {
        break;
      }
      copied += size;
    }
    return copied;
  }

  void truncate(int64_t bytes) const {
    for (size_t lane = 0; lane < lanes(); ++lane) files_[lane].truncate(bytes_in(lane, bytes));
  }

 private:
  // How many of the space's first bytes are in a lane.
  int64_t bytes_in(size_t lane, int64_t bytes) const {
    const int64_t round = stripe_ * static_cast<int64_t>(lanes());
    return bytes / round * stripe_ +
           std::clamp<int64_t>(bytes % round - stripe_ * static_cast<int64_t>(lane), 0, stripe_);
  }

  const int64_t stripe_;
  std::deque<SpillFile> files_;
};

}  // namespace stepkit::memory
