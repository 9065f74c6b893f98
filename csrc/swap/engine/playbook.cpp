#include "swap/engine/playbook.h"

#include <algorithm>
#include <cstdlib>
#include <utility>

#include "swap/planner/postpone.h"

namespace stepkit::swap {
namespace {

constexpr size_t kMostPlays = 32;
// Stands in until a copy has been timed.
constexpr double kUnmeasuredGbPerS = 10;

bool begins_with(const Play& play, size_t count, uint64_t signature) {
  const std::vector<Recording::Entry>& entries = play.recording->entries;
  return count > 0 && count <= entries.size() && entries[count - 1].signature == signature;
}

void note_growth(Play& play, const Recording& run) {
  play.growth.resize(run.entries.size());
  for (size_t op = 0; op < play.growth.size(); ++op) {
    play.growth[op] = std::max(play.growth[op], run.entries[op].growth());
    if (op + 1 < play.growth.size()) play.usual_growth = std::max(play.usual_growth, play.growth[op]);
  }
}

bool fits(const Recording& recording, Bytes budget) {
  return std::all_of(recording.entries.begin(), recording.entries.end(),
                     [budget](auto& entry) { return entry.alive + entry.op.other_bytes <= budget; });
}

std::shared_ptr<Play> play_of(const std::shared_ptr<Recording>& recording, Bytes budget) {
  auto play = std::make_shared<Play>(Play{recording});
  play->fits = fits(*recording, budget);
  note_growth(*play, *recording);
  return play;
}

// Other bytes are an upper bound, which may not fit although the step does. Then everything else makes way.
// Only a storage that the program shrank can leave the buffers themselves too large.
Trace fitted(Trace trace, Bytes& budget) {
  const Bytes margin = margin_of(budget);
  for (Op& op : trace.ops) {
    Bytes room = budget;
    for (const std::vector<int>* buffers : {&op.reads, &op.writes}) {
      for (const int buffer : *buffers) room -= trace.sizes[static_cast<size_t>(buffer)];
    }
    if (room < 0) budget -= room;
    if (op.other_bytes > 0) op.other_bytes = std::clamp<Bytes>(room, 0, op.other_bytes + margin);
  }
  return trace;
}

}  // namespace

std::shared_ptr<Play> Playbook::match(const std::shared_ptr<Play>& current, size_t count, uint64_t signature,
                                      Bytes baseline) {
  if (current && begins_with(*current, count, signature)) return current;
  // While this may still be a step that fits, nothing is moved.
  const auto distance = [&](const Play& play) {
    return std::pair(std::abs(play.recording->baseline - baseline) / (margin_of(limits_.budget) + 1),
                     !play.fits);
  };
  std::shared_ptr<Play> best;
  for (const std::shared_ptr<Play>& play : plays_) {
    if (begins_with(*play, count, signature) && (!best || distance(*play) < distance(*best))) best = play;
  }
  if (best) prepare(*best);
  return best;
}

std::shared_ptr<Play> Playbook::file(const std::shared_ptr<Recording>& recording) {
  const size_t count = recording->entries.size();
  if (!recording->complete || count == 0) return play_of(recording, limits_.budget);
  auto found = std::find_if(plays_.begin(), plays_.end(), [&](const std::shared_ptr<Play>& play) {
    const Recording& earlier = *play->recording;
    return earlier.entries.size() == count &&
           begins_with(*play, count, recording->entries.back().signature) &&
           earlier.inherited == recording->inherited && starts_near(*play, recording->baseline);
  });
  if (found == plays_.end()) {
    if (plays_.size() == kMostPlays) plays_.pop_back();
    return *plays_.insert(plays_.begin(), play_of(recording, limits_.budget));
  }
  std::rotate(plays_.begin(), found, found + 1);
  const std::shared_ptr<Play> repeated = plays_.front();
  // The first runs are slowed by warming up, so the 2nd, 4th, 8th and so on are planned from afresh.
  const int64_t runs = ++repeated->runs;
  if ((runs & (runs - 1)) == 0) {
    plays_.front() = play_of(recording, limits_.budget);
    plays_.front()->runs = runs;
  }
  if (runs > 2) {
    plays_.front()->growth = repeated->growth;
    note_growth(*plays_.front(), *recording);
  }
  return repeated;
}

void Playbook::set_budget(Bytes budget) {
  if (std::exchange(limits_.budget, budget) == budget) return;
  for (const std::shared_ptr<Play>& play : plays_) {
    play->fits = fits(*play->recording, budget);
    play->forecast = nullptr;
  }
}

bool Playbook::starts_near(const Play& play, Bytes baseline) const {
  return std::abs(play.recording->baseline - baseline) <= margin_of(limits_.budget);
}

Bytes Playbook::growth_at(size_t op, uint64_t signature, Bytes baseline) const {
  Bytes most = 0;
  for (const std::shared_ptr<Play>& play : plays_) {
    if (begins_with(*play, op + 1, signature) && starts_near(*play, baseline))
      most = std::max(most, play->growth[op]);
  }
  return most;
}

Bytes Playbook::usual_growth() const {
  Bytes most = 0;
  for (const std::shared_ptr<Play>& play : plays_) most = std::max(most, play->usual_growth);
  return most;
}

// The step's own copies decide, because they ran beside its work. Earlier ones fill in.
Link Playbook::learn(const Traffic& traffic) {
  for (const int way : {0, 1}) {
    if (traffic.ms[way] > 0) traffic_.bytes[way] = traffic.bytes[way], traffic_.ms[way] = traffic.ms[way];
  }
  const auto speed = [&](int way) {
    if (!(traffic_.ms[way] > 0)) way = 1 - way;
    return traffic_.ms[way] > 0 ? traffic_.bytes[way] / traffic_.ms[way] / 1e6 : kUnmeasuredGbPerS;
  };
  return {speed(1), speed(0)};
}

void Playbook::prepare(Play& play) {
  if (play.forecast) return;
  client_.while_waiting([&] {
    const Measured& measured = play.recording->measure();
    play.link = learn(measured.traffic);
    // A persistent buffer is counted from the start, so the trace can need more than the step did.
    Limits limits = play.fits ? Limits{kUnlimited} : limits_;
    const Trace trace = play.fits ? measured.trace : fitted(measured.trace, limits.budget);
    Forecast forecast = make_plan(trace, limits, play.link);
    if (play.recording->hides_memory)
      forecast = postpone_fetches(trace, std::move(forecast), limits, play.link);
    play.uses.assign(trace.sizes.size(), {-1, -1});
    for (size_t op = 0; op < trace.ops.size(); ++op) {
      for (const std::vector<int>* buffers : {&trace.ops[op].reads, &trace.ops[op].writes}) {
        for (const int buffer : *buffers) {
          auto& [first, last] = play.uses[static_cast<size_t>(buffer)];
          last = static_cast<int>(op);
          if (first < 0) first = last;
        }
      }
    }
    play.forecast = std::make_shared<Forecast>(std::move(forecast));
  });
}

}  // namespace stepkit::swap
