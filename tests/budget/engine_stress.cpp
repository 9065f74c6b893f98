// Seeded random programs against the engine, on a tier that delays and fails copies, with freed memory
// poisoned. Usage: stress [first seed] [number of seeds]
#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <random>
#include <thread>

#include "budget/engine/engine.h"
#include "core/errors.h"

namespace {

using namespace stepkit;
using namespace stepkit::budget;
using Memory = std::vector<unsigned char>;

constexpr Bytes kLargest = 12'000;
constexpr unsigned char kPoison = 0xdd;

struct Tally {
  long copies = 0, planned_steps = 0, followed_ops = 0, disk_errors = 0, budget_errors = 0, uses_on_host = 0;
} tally;
unsigned current_seed;

void require(bool rule, const char* fault) {
  if (rule) return;
  std::printf("seed %u: %s\n", current_seed, fault);
  std::fflush(stdout);
  std::_Exit(1);
}

// Freed memory is poisoned and handed out again at once, so a late copy spoils a buffer that is checked.
class Machine : public Client {
 public:
  Machine(Bytes budget, bool counts) : budget_(budget), counts_(counts) {}

  std::unique_ptr<Tier> open_tier() override {
    return make_threaded_tier(
        [this](bool outward, Extent extent, Address address) {
          std::mt19937& dice = dice_[extent.block ? 2 : outward];
          if (const unsigned delay = dice() % 8; delay < 3 && !extent.block) {
            std::this_thread::sleep_for(std::chrono::microseconds(delay * 150));
          }
          if (failing && dice() % 6 == 0) throw FileError(EIO, "cannot copy", "the test tier");
          void* device = reinterpret_cast<void*>(address);
          void* host =
              extent.block ? static_cast<void*>(extent.block) : &host_.at(static_cast<size_t>(extent.offset));
          std::memcpy(outward ? host : device, outward ? device : host, static_cast<size_t>(extent.bytes));
          copies.fetch_add(1, std::memory_order_relaxed);
        },
        [this](Bytes bytes) {
          if (failing) throw FileError(ENOSPC, "cannot map", "the test tier");
          return HostBlock(new char[static_cast<size_t>(bytes)], std::default_delete<char[]>());
        });
  }

  bool allocate(Id buffer, Bytes bytes, bool optional) override {
    if (optional && ++requests_ % 23 == 0) return false;
    require(!enforcing || usage_.current + bytes <= budget_, "the engine allocated past the budget");
    create(buffer, bytes);
    return true;
  }

  void create(Id buffer, Bytes bytes) {
    if (spare_.empty()) spare_.emplace_back(kLargest, kPoison);
    require(resident_.emplace(buffer, Block{std::move(spare_.back()), bytes}).second, "allocated twice");
    spare_.pop_back();
    count(bytes);
  }

  void free(Id buffer) override {
    require(!held.count(buffer) || host_blocks.count(buffer), "the engine freed what the program holds");
    require(!state.count(buffer) || host_blocks.count(buffer),
            "the engine freed memory that state points at");
    auto node = resident_.extract(buffer);
    if (!node) return;
    Memory& memory = spare_.emplace_back(std::move(node.mapped().memory));
    std::memset(memory.data(), kPoison, memory.size());
    count(-node.mapped().bytes);
  }

  std::pair<Address, Bytes> locate(Id buffer) override {
    return {reinterpret_cast<Address>(resident_.at(buffer).memory.data()), resident_.at(buffer).bytes};
  }
  // What the program sees.
  unsigned char* data(Id buffer) {
    if (host_blocks.count(buffer)) return reinterpret_cast<unsigned char*>(host_blocks.at(buffer).get());
    return resident_.at(buffer).memory.data();
  }
  bool repoint(Id buffer, const HostBlock& block, Bytes, const Copying& copy) override {
    if (held.count(buffer)) return false;
    copy(true);
    block ? void(host_blocks[buffer] = block) : void(host_blocks.erase(buffer));
    return true;
  }
  bool is_held(Id buffer, bool) override { return held.count(buffer); }
  Stream stream() override { return 0; }
  std::optional<Usage> usage() override { return counts_ ? std::optional(usage_) : std::nullopt; }
  void while_waiting(const std::function<void()>& wait) override { wait(); }

  void count(Bytes change) {
    usage_.ever_allocated += std::max<Bytes>(change, 0);
    usage_.peak = std::max(usage_.peak, usage_.current += change);
  }
  Bytes bytes() const { return usage_.current; }

  std::set<Id> held;
  std::set<Id> state;
  std::map<Id, HostBlock> host_blocks;
  bool enforcing = true;
  std::atomic<bool> failing = false;
  std::atomic<long> copies = 0;

 private:
  struct Block {
    Memory memory;
    Bytes bytes;
  };
  Bytes budget_;
  bool counts_;
  Usage usage_{0, 0, 0, 2 * budget_};
  long requests_ = 0;
  std::map<Id, Block> resident_;
  std::vector<Memory> spare_;
  Memory host_ = Memory(1 << 20, kPoison);
  // One for each copy thread, and one for state, which the caller's thread copies.
  std::mt19937 dice_[3] = {std::mt19937(current_seed), std::mt19937(~current_seed),
                           std::mt19937(current_seed + 1)};
};

class Program {
 public:
  explicit Program(unsigned seed)
      : random_(seed),
        budget_(kLargest * (5 + below(4))),
        counts_(below(2)),
        host_budget_(below(5) ? kUnlimited : kLargest * (4 + below(8))),
        machine_(budget_, counts_),
        engine_(machine_, kCpu, {budget_, below(3) ? kUnlimited : below(3) * kLargest}, host_budget_) {}

  // Steps follow one of two scripts, so that they get plans, and now and then stray from it or meet a bad
  // disk.
  void run() {
    const unsigned scripts[] = {static_cast<unsigned>(random_()), static_cast<unsigned>(random_())};
    kept_ = static_cast<size_t>(below(8));
    while (live_.size() < kept_) add(Engine::Origin::kBlank, 1 + below(kLargest));
    for (int count = host_budget_ == kUnlimited ? 10 * below(2) : 0; count > 0; --count, ++kept_) add_state();
    const bool is_steady = below(2);  // so that steps have a reference to follow
    for (int step = 0; step < 10; ++step) {
      const bool may_differ = !is_steady || step > 5;
      machine_.failing = may_differ && below(8) == 0;
      run_step(scripts[may_differ && below(3) == 0], may_differ && below(4) == 0 ? below(60) : -1);
    }
    machine_.failing = machine_.enforcing = false;
    // A copy that failed earlier is reported once, when it is first needed.
    for (int tries = 0; !attempt([&] { engine_.close(); }); ++tries)
      require(tries < 50, "close keeps failing");
    for (size_t i = 0; i < live_.size(); ++i) use({i}, 0, OpKind::kUse);
    machine_.held.clear();
    while (!live_.empty()) remove(0);
    require(machine_.bytes() == 0, "memory leaked");
    tally.copies += machine_.copies;
  }

 private:
  struct Value {
    Id id;
    Bytes bytes;
    bool borrowed;
    Memory expected{};  // empty until it is written
  };

  int below(Bytes count) { return static_cast<int>(random_() % static_cast<unsigned>(count)); }

  template <class Work>
  bool attempt(Work work) {
    try {
      work();
      return true;
    } catch (const FileError&) {
      ++tally.disk_errors;
    } catch (const BudgetError& error) {
      require(host_budget_ != kUnlimited, "a budget that can be met was refused");
      require(error.min_budget > budget_, "min_budget is not above the budget");
      ++tally.budget_errors;
    }
    return false;
  }

  void run_step(unsigned script, int strays_at) {
    std::mt19937 dice(script);
    if (!attempt([&] { engine_.begin_step(); })) return;
    const bool succeeded = attempt([&] {
      for (int op = 0; op < 60; ++op) {
        if (op == strays_at) dice.seed(random_());
        run_op(dice, op < 30);
        tally.followed_ops += engine_.is_following();
      }
    });
    machine_.held.clear();
    while (live_.size() > kept_) remove(live_.size() - 1);
    attempt([&] { engine_.end_step(succeeded ? Engine::Ending::kSuccess : Engine::Ending::kFailure); });
    touch_all_state();
    if (below(3) == 0)
      tally.planned_steps += !engine_.summarise(engine_.last_step()).forecast->plan.actions.empty();
  }

  void run_op(std::mt19937& dice, bool growing) {
    // The program holds at most one buffer from earlier ops.
    while (machine_.held.size() > dice() % 2) machine_.held.erase(machine_.held.begin());
    if (live_.empty() || dice() % 4 < (growing ? 3u : 1u)) {
      const auto origin = static_cast<Engine::Origin>(dice() % 3);
      add(origin, dice() % 4 ? static_cast<Bytes>(1 + dice() % kLargest) : 4096);
      use({live_.size() - 1}, 1, OpKind::kSave);
    } else {
      std::vector<size_t> chosen(1 + dice() % 2);
      for (size_t& index : chosen) index = dice() % live_.size();
      const size_t writes = dice() % 2;
      use(chosen, writes, dice() % 2 ? OpKind::kRestore : OpKind::kUse);
      if (!growing && chosen[0] >= kept_ && dice() % 2) remove(chosen[0]);
    }
    if (const auto scratch = static_cast<Bytes>(dice() % kLargest); counts_) {
      machine_.count(scratch);
      machine_.count(-scratch);
    }
    if (const Id id = below(static_cast<Bytes>(kept_) + 1); machine_.state.count(id)) {
      check(live_[static_cast<size_t>(id)]);
      if (below(20) == 0) machine_.held.insert(id);
    }
    if (dice() % 16 == 0) {
      dice() % 2 ? engine_.lock({}, OpKind::kSave) : engine_.use({}, OpKind::kUpdate);
    }
    if (below(3) == 0) touch_all_state();
    if (below(4) == 0) std::this_thread::sleep_for(std::chrono::microseconds(below(200)));
  }

  void add(Engine::Origin origin, Bytes bytes) {
    Value& value = live_.emplace_back(Value{next_id_++, bytes, origin == Engine::Origin::kBorrowed});
    if (origin != Engine::Origin::kBlank) {
      machine_.create(value.id, bytes);
      write(value);
    }
    engine_.add(value.id, bytes, origin);
  }

  void add_state() {
    Value& value = live_.emplace_back(Value{next_id_++, 1 + below(kLargest), false});
    value.expected.assign(static_cast<size_t>(value.bytes), 1);
    machine_.state.insert(value.id);
    engine_.add_state(value.id, value.bytes, kWeights, below(64),
                      reinterpret_cast<Address>(value.expected.data()));
  }

  // The engine is told of none of these writes.
  void touch_all_state() {
    for (Value& value : live_) {
      if (!machine_.state.count(value.id)) continue;
      check(value);
      if (below(2)) write(value);
    }
  }

  void check(const Value& value) {
    require(std::equal(value.expected.begin(), value.expected.end(), machine_.data(value.id)),
            "wrong contents");
  }

  void write(Value& value) {
    value.expected.resize(static_cast<size_t>(value.bytes));
    for (size_t done = 0, size = value.expected.size(); done < size; done += 1000) {
      std::memset(&value.expected[done], below(kPoison), std::min<size_t>(1000, size - done));
    }
    std::copy(value.expected.begin(), value.expected.end(), machine_.data(value.id));
  }

  // The first `writes` of them are written.
  void use(const std::vector<size_t>& chosen, size_t writes, OpKind kind) {
    std::vector<Use> uses;
    for (const size_t index : chosen) uses.push_back({live_[index].id, uses.size() < writes});
    // Without a count of all memory, a buffer is outside the budget while it is borrowed.
    const bool was_enforcing = machine_.enforcing;
    const auto is_borrowed = [](const Value& value) { return value.borrowed; };
    machine_.enforcing &= counts_ || std::none_of(live_.begin(), live_.end(), is_borrowed);
    try {
      engine_.use(uses, kind);
    } catch (...) {
      machine_.enforcing = was_enforcing;
      throw;
    }
    require(!machine_.enforcing || machine_.bytes() <= budget_, "the budget is overrun");
    machine_.enforcing = was_enforcing;
    for (Value& value : live_) value.borrowed &= !engine_.find(value.id);
    for (size_t i = 0; i < chosen.size(); ++i) {
      Value& value = live_[chosen[i]];
      machine_.held.insert(value.id);
      check(value);
      tally.uses_on_host += machine_.host_blocks.count(value.id) > 0;
      if (i < writes) write(value);
    }
  }

  void remove(size_t index) {
    const Id id = live_[index].id;
    machine_.held.erase(id);
    machine_.state.erase(id);
    engine_.remove(id);
    machine_.free(id);
    machine_.host_blocks.erase(id);
    live_.erase(live_.begin() + static_cast<ptrdiff_t>(index));
  }

  std::mt19937 random_;
  Bytes budget_;
  bool counts_;
  Bytes host_budget_;
  Machine machine_;
  Engine engine_;
  std::vector<Value> live_;  // the first `kept_` outlive the steps
  size_t kept_ = 0;
  Id next_id_ = 0;
};

}  // namespace

int main(int count, char** arguments) {
  const unsigned first = count > 1 ? static_cast<unsigned>(std::atoi(arguments[1])) : 0;
  const unsigned seeds = count > 2 ? static_cast<unsigned>(std::atoi(arguments[2])) : 100;
  for (current_seed = first; current_seed < first + seeds; ++current_seed) Program(current_seed).run();
  std::printf("%u programs: %ld copies, %ld plans read, %ld disk errors, %ld budgets refused\n", seeds,
              tally.copies, tally.planned_steps, tally.disk_errors, tally.budget_errors);
  require(seeds < 100 || (tally.copies && tally.planned_steps && tally.disk_errors && tally.budget_errors &&
                          tally.uses_on_host && tally.followed_ops),
          "the programs missed a path");
}
