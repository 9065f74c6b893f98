#include <sys/mman.h>

#include <condition_variable>
#include <deque>
#include <future>
#include <mutex>
#include <thread>

#include "budget/engine/tier.h"
#include "cpu/checksum.h"
#include "cpu/parallel.h"
#include "memory/mapped_file.h"
#include "memory/page_dropper.h"
#include "memory/striped_file.h"

namespace stepkit::budget {
namespace {

class QueuedCopy : public Copy {
 public:
  QueuedCopy(bool is_outward, Bytes size, Address memory, std::vector<Extent> extents)
      : Copy(is_outward, size), memory_(memory), extents_(std::move(extents)) {}

  void run(const Transfer& transfer) {
    if (claimed_.exchange(true)) return;
    started.set({kCpu, 0});
    try {
      for (const Extent& extent : extents_) {
        transfer(outward, extent, memory_);
        memory_ += static_cast<Address>(extent.bytes);
      }
    } catch (...) {
      error_ = std::current_exception();
    }
    ended.set({kCpu, 0});
    promise_.set_value(!error_);
  }

  bool done() override { return made_.wait_for(std::chrono::seconds(0)) == std::future_status::ready; }
  bool wait() override { return made_.get(); }
  void finish(Stream) override {
    if (!wait() && error_) std::rethrow_exception(error_);
  }
  void cancel() override {
    if (!claimed_.exchange(true)) promise_.set_value(false);
  }

 private:
  Address memory_;
  std::vector<Extent> extents_;
  std::atomic<bool> claimed_ = false;  // by `run` or by `cancel`, whichever comes first
  std::promise<bool> promise_;
  std::shared_future<bool> made_ = promise_.get_future();
  std::exception_ptr error_;
};

class FinishedCopy : public Copy {
 public:
  using Copy::Copy;
  bool done() override { return true; }
  void finish(Stream) override {}
  bool wait() override { return true; }
};

// The checksum of the piece at offset `start` in `memory`. The piece stops at offset `end` at the latest.
uint64_t checksum_of(Address memory, Bytes start, Bytes end) {
  return cpu::checksum_of_piece(memory + static_cast<Address>(start),
                                std::min(end - start, checksum::kPieceBytes));
}

// Shares a copy among the threads that compute. `work(task)` returns the bytes that it has copied.
template <class Work>
std::shared_ptr<Copy> copy_in_tasks(bool outward, Bytes bytes, size_t tasks, const Work& work) {
  auto copy = std::make_shared<FinishedCopy>(outward, 0);
  std::atomic<Bytes> copied = 0;
  std::mutex mutex;
  std::exception_ptr error;
  const auto run = [&](size_t task) {
    try {
      copied += work(task);
    } catch (...) {
      const std::lock_guard lock(mutex);
      error = std::current_exception();
    }
  };
  copy->started.set({kCpu, 0});
  cpu::parallel_for(tasks, tasks > 1 ? bytes : 0, run, {});
  if (error) std::rethrow_exception(error);
  copy->ended.set({kCpu, 0});
  copy->bytes = copied;
  return copy;
}

// Copies state on the threads that compute, which have to wait for it anyway. `work(start, end)` handles
// whole pieces, few enough to stay in a core's cache.
template <class Work>
std::shared_ptr<Copy> copy_in_parallel(bool outward, Bytes bytes, const Work& work) {
  constexpr Bytes kTaskBytes = 8 * checksum::kPieceBytes;
  return copy_in_tasks(outward, bytes, static_cast<size_t>((bytes + kTaskBytes - 1) / kTaskBytes),
                       [&](size_t task) {
                         const Bytes start = static_cast<Bytes>(task) * kTaskBytes;
                         return work(start, std::min(start + kTaskBytes, bytes));
                       });
}

class CopyThread {
 public:
  explicit CopyThread(const Transfer& transfer)
      : thread_([this, &transfer] {
          while (const std::shared_ptr<QueuedCopy> copy = pop()) copy->run(transfer);
        }) {}
  ~CopyThread() {
    push(nullptr);
    thread_.join();
  }

  // Null ends the thread.
  void push(std::shared_ptr<QueuedCopy> copy) {
    {
      const std::lock_guard lock(mutex_);
      queue_.push_back(std::move(copy));
    }
    filled_.notify_one();
  }

 private:
  std::shared_ptr<QueuedCopy> pop() {
    std::unique_lock lock(mutex_);
    filled_.wait(lock, [this] { return !queue_.empty(); });
    std::shared_ptr<QueuedCopy> copy = std::move(queue_.front());
    queue_.pop_front();
    return copy;
  }

  std::mutex mutex_;
  std::condition_variable filled_;
  std::deque<std::shared_ptr<QueuedCopy>> queue_;
  std::thread thread_;
};

class ThreadedTier : public Tier {
 public:
  ThreadedTier(Transfer transfer, std::function<HostBlock(Bytes)> map)
      : transfer_(std::move(transfer)), map_(std::move(map)) {}

  void grow(Bytes) override {}
  Bytes shrink(Bytes capacity) override { return capacity; }
  HostBlock map(Bytes bytes) override { return map_(bytes); }
  void order_after(Stream) override {}

  std::shared_ptr<Copy> copy(bool outward, Address memory, std::vector<Extent> extents, Bytes bytes,
                             Stream) override {
    auto queued = std::make_shared<QueuedCopy>(outward, bytes, memory, std::move(extents));
    (outward ? out_ : in_).push(queued);
    return queued;
  }

  std::shared_ptr<Copy> fetch_state(StateCopy& copy, Address memory, Bytes bytes, Stream) override {
    if (!copy.checksums) {
      const std::shared_ptr<uint64_t[]> made(
          new uint64_t[static_cast<size_t>(checksum::count_pieces(bytes))]);
      copy.checksums = HostBlock(made, reinterpret_cast<char*>(made.get()));
    }
    memory::prefer_huge_pages(memory, bytes);
    return copy_in_parallel(false, bytes, [&](Bytes start, Bytes end) {
      transfer_part(false, copy, memory, start, end);
      for (Bytes at = start; at < end; at += checksum::kPieceBytes)
        stored_checksum(copy, at) = checksum_of(memory, at, end);
      return end - start;
    });
  }

  std::shared_ptr<Copy> write_back(const StateCopy& copy, Address memory, Bytes bytes, Stream) override {
    return copy_in_parallel(true, bytes, [&](Bytes start, Bytes end) {
      while (copy.checksums && start < end && stored_checksum(copy, start) == checksum_of(memory, start, end))
        start += checksum::kPieceBytes;
      // What follows a changed piece has nearly always changed too, so it is written without a check.
      if (start < end) transfer_part(true, copy, memory, start, end);
      return std::max<Bytes>(end - start, 0);
    });
  }

 private:
  static uint64_t& stored_checksum(const StateCopy& copy, Bytes at) {
    return reinterpret_cast<uint64_t*>(copy.checksums.get())[at / checksum::kPieceBytes];
  }
  void transfer_part(bool outward, const StateCopy& copy, Address memory, Bytes start, Bytes end) const {
    transfer_(outward, {0, end - start, copy.block.get() + start}, memory + static_cast<Address>(start));
  }

  Transfer transfer_;
  std::function<HostBlock(Bytes)> map_;
  CopyThread out_{transfer_};
  CopyThread in_{transfer_};
};

// The space is striped over some files, and the blocks are mapped from another.
class SpillTier : public ThreadedTier {
 public:
  SpillTier(const std::shared_ptr<memory::StripedFile>& file,
            const std::shared_ptr<memory::MappedFile>& blocks, bool counts_all_tensors)
      : ThreadedTier([file, blocks](bool outward, Extent extent,
                                    Address memory) { transfer(*file, *blocks, outward, extent, memory); },
                     [blocks](Bytes bytes) { return blocks->map(bytes); }),
        file_(file),
        blocks_(blocks),
        counts_all_tensors_(counts_all_tensors) {}

  // A copy thread with no core of its own delays one thread of each kernel, and so all of them, for as long
  // as it copies. The kernels' threads are quicker if they share the copy. Only a read that needs the disk is
  // left to the copy thread.
  std::shared_ptr<Copy> copy(bool outward, Address memory, std::vector<Extent> extents, Bytes bytes,
                             Stream stream) override {
    const auto copy_lane = [&](size_t lane) {
      Bytes copied = 0;
      Address at = memory;
      for (const Extent& extent : extents) {
        copied += file_->copy_lane(lane, outward, extent.offset, at, extent.bytes, false);
        at += static_cast<Address>(extent.bytes);
      }
      return copied;
    };
    if (counts_all_tensors_ && !cpu::has_idle_core()) {
      if (auto made = copy_in_tasks(outward, bytes, file_->lanes(), copy_lane); made->bytes == bytes)
        return made;
    }
    return ThreadedTier::copy(outward, memory, std::move(extents), bytes, stream);
  }

  HostBlock map(Bytes bytes) override {
    if (counts_all_tensors_ && !dropper_)
      dropper_.emplace([blocks = blocks_] { blocks->drop_pages(); }, memory::kLargePage);
    return ThreadedTier::map(bytes);
  }
  void read_ahead(const StateCopy& copy, Bytes bytes) override {
    const auto into_page =
        reinterpret_cast<Address>(copy.block.get()) % static_cast<Address>(memory::page_bytes());
    madvise(copy.block.get() - into_page, into_page + static_cast<size_t>(bytes), MADV_WILLNEED);
  }
  void expect_direct_use() override {
    if (dropper_) blocks_->drop_pages(), dropper_->alert();
  }
  Bytes shrink(Bytes capacity) override { return file_->truncate(capacity), capacity; }
  bool must_remap() const override { return blocks_->must_move(); }
  void remap() override { blocks_->move_after_fork(); }

 private:
  static void transfer(const memory::StripedFile& file, const memory::MappedFile& blocks, bool outward,
                       Extent extent, Address memory) {
    char* const data = reinterpret_cast<char*>(memory);
    if (!extent.block) {
      // Either way this memory is soon freed, trimmed from the heap and faulted in again.
      memory::prefer_huge_pages(memory, extent.bytes);
      for (size_t lane = 0; lane < file.lanes(); ++lane)
        file.copy_lane(lane, outward, extent.offset, memory, extent.bytes, true);
    } else {
      outward ? blocks.write(extent.block, data, extent.bytes)
              : blocks.read(extent.block, data, extent.bytes);
    }
  }

  std::shared_ptr<memory::StripedFile> file_;
  std::shared_ptr<memory::MappedFile> blocks_;
  bool counts_all_tensors_;
  std::optional<memory::PageDropper> dropper_;
};

}  // namespace

std::unique_ptr<Tier> make_threaded_tier(Transfer transfer, std::function<HostBlock(Bytes)> map) {
  return std::make_unique<ThreadedTier>(std::move(transfer), std::move(map));
}

std::unique_ptr<Tier> make_spill_tier(const std::string& directory, bool counts_all_tensors) {
  constexpr int kMostLanes = 8;
  const int lanes =
      counts_all_tensors && !cpu::has_idle_core() ? std::min(cpu::num_threads(), kMostLanes) : 1;
  return std::make_unique<SpillTier>(std::make_shared<memory::StripedFile>(directory, lanes),
                                     std::make_shared<memory::MappedFile>(directory, counts_all_tensors),
                                     counts_all_tensors);
}

}  // namespace stepkit::budget
