// Seeded random programs against the allocator, from several threads. Every block holds a pattern that is
// checked when it is freed, whatever pages have moved meanwhile. Usage: stress [first seed] [number of seeds]
#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <random>
#include <thread>

#include "memory/allocator.h"

namespace {

using namespace stepkit;
using namespace stepkit::memory;

constexpr int kThreads = 4, kMoves = 250;
constexpr size_t kStride = 509;  // in words: just under a page, so that every page is touched
unsigned current_seed;

void require(bool rule, const char* fault) {
  if (rule) return;
  std::printf("seed %u: %s\n", current_seed, fault);
  std::fflush(stdout);
  std::_Exit(1);
}

struct Block {
  uint64_t* words;
  size_t count;
  uint64_t key;
  Owner owner;

  template <class Visit>
  void for_some_words(Visit visit) const {
    for (size_t i = 0; i + 1 < count; i += kStride) visit(words[i], key + i);
    visit(words[count - 1], ~key);
  }
};

// Any thread may free a block.
std::mutex mutex;
std::vector<Block> blocks;

Block make(std::mt19937_64& random) {
  Allocator& allocator = Allocator::instance();
  const size_t most[] = {60 << 10, 300 << 10, 3 << 20, 9 << 20};
  const size_t count = 1 + random() % (most[random() % 4] / 8), alignment = random() % 8 ? 64 : 4096;
  const Owner owner =
      count * 8 >= Allocator::kSmallestBlock && random() % 3 == 0 ? Owner::kArray : Owner::kTensor;
  const bool zeroed = owner == Owner::kArray && count < (1 << 19);
  void* data = allocator.allocate(count * 8, alignment, owner, zeroed);
  require(!data == (count * 8 < Allocator::kSmallestBlock),
          "a large block was refused, or a small one served");
  require(reinterpret_cast<Address>(data) % alignment == 0, "a block is misaligned");
  if (!data) require(allocator.count_malloced(data = std::malloc(count * 8), count * 8), "no count");
  const Block block{static_cast<uint64_t*>(data), count, random(), owner};
  block.for_some_words([&](uint64_t& word, uint64_t value) {
    require(!zeroed || word == 0, "a zeroed block is not zero");
    word = value;
  });
  return block;
}

void check_and_free(const Block& block) {
  block.for_some_words([](uint64_t word, uint64_t value) { require(word == value, "a block has changed"); });
  const bool is_large = block.count * 8 >= Allocator::kSmallestBlock;
  require(Allocator::instance().size_of(block.words) == (is_large ? block.count * 8 : 0), "a wrong size");
  require(Allocator::instance().release(block.words, block.owner) == is_large, "a block's owner is mistaken");
  if (!is_large) std::free(block.words);
}

void run_thread(uint64_t seed) {
  std::mt19937_64 random(seed);
  TensorCounter watch;
  for (int move = 0; move < kMoves; ++move) {
    const uint64_t dice = random() % 100;
    if (dice < 2) {
      Allocator::instance().empty_cache();
    } else if (dice < 6) {
      watch.set_limit(dice % 2 ? std::nullopt : std::optional<int64_t>(random() % (40 << 20)));
      require(watch.take_peak() >= 0, "a peak is negative");
    } else if (dice < (move / 50 % 2 ? 35u : 70u)) {
      const Block block = make(random);
      const std::lock_guard lock(mutex);
      blocks.push_back(block);
    } else if (std::unique_lock lock(mutex); !blocks.empty()) {
      std::swap(blocks[random() % blocks.size()], blocks.back());
      const Block block = blocks.back();
      blocks.pop_back();
      lock.unlock();
      check_and_free(block);
    }
  }
}

void check_size_table(unsigned seed) {
  std::mt19937_64 random(seed);
  SizeTable table;
  std::map<Address, int64_t> expected;
  for (int64_t move = 1; move < 20'000; ++move) {
    const Address address = 64 * (1 + random() % 3000);
    const bool inserts = random() % 2;
    const int64_t before = inserts ? table.insert(address, move) : table.remove(address);
    require(before == std::exchange(expected[address], inserts ? move : 0), "the size table lost an entry");
  }
}

}  // namespace

int main(int argc, char** argv) {
  const auto argument = [&](int i, unsigned usual) {
    return i < argc ? static_cast<unsigned>(std::atoi(argv[i])) : usual;
  };
  const unsigned first = argument(1, 0), count = argument(2, 20);
  Allocator& allocator = Allocator::instance();
  for (current_seed = first; current_seed < first + count; ++current_seed) {
    check_size_table(current_seed);
    std::vector<std::thread> threads;
    for (unsigned i = 0; i < kThreads; ++i) threads.emplace_back(run_thread, current_seed * kThreads + i);
    for (std::thread& thread : threads) thread.join();
    int64_t alive = 0;
    for (const Block& block : blocks) alive += static_cast<int64_t>(8 * block.count);
    const auto [allocated, peak, reserved] = allocator.stats();
    require(allocated == alive && peak >= alive && reserved >= alive, "the count is wrong");
    require(reserved <= peak + peak / 20 + (16 << 20), "too much is reserved");
    for (const Block& block : std::exchange(blocks, {})) check_and_free(block);
    allocator.empty_cache();
    allocator.reset_peak();
    require(allocator.stats().reserved == 0 && allocator.stats().peak == 0, "memory is left");
  }
  std::printf("%u programs of %d threads\n", count, kThreads);
}
