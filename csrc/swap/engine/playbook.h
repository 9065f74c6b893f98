// The kinds of step seen so far, and their plans.
#pragma once

#include "swap/engine/recording.h"
#include "swap/planner/planner.h"

namespace stepkit::swap {

// On a GPU the same step can take a little more memory the next time, because the allocator reuses blocks
// that are up to 1 MiB too large. A step that does not fit keeps this much in hand.
inline Bytes margin_of(Bytes budget) { return std::min<Bytes>(budget / 16, 16 << 20); }

struct Play {
  std::shared_ptr<Recording> recording;
  std::shared_ptr<const Forecast> forecast{};  // made when first wanted
  std::vector<std::pair<int, int>> uses{};     // with that, each buffer's first and last op, or -1
  Link link{};
  bool fits = false;
  int64_t runs = 1;
  std::vector<Bytes> growth{};  // each op's most in any run, but for the first once there is another
  Bytes usual_growth = 0;       // the most of those, but for the last op's, which may be the optimizer

  size_t ops() const { return recording->entries.size(); }
};

class Playbook {
 public:
  Playbook(Client& client, Limits limits) : client_(client), limits_(limits) {}

  // A play whose first `count` ops have this signature, planned. `current` stays while it matches.
  std::shared_ptr<Play> match(const std::shared_ptr<Play>& current, size_t count, uint64_t signature,
                              Bytes baseline);
  // Takes a finished step. Returns the play that it repeated, or a new one.
  std::shared_ptr<Play> file(const std::shared_ptr<Recording>& recording);
  void prepare(Play& play);
  // Plans for another budget are dropped.
  void set_budget(Bytes budget);
  // The most that an op has grown by, in any kind of step that began this way.
  Bytes growth_at(size_t op, uint64_t signature, Bytes baseline) const;
  Bytes usual_growth() const;
  bool empty() const { return plays_.empty(); }

 private:
  bool starts_near(const Play& play, Bytes baseline) const;
  Link learn(const Traffic& traffic);

  Client& client_;
  Limits limits_;
  std::vector<std::shared_ptr<Play>> plays_;  // the latest first
  Traffic traffic_;
};

}  // namespace stepkit::swap
