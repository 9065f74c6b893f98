// When the engine refuses a budget, and what it says then.
#include "budget/engine/engine.h"
#include "core/errors.h"

namespace stepkit::budget {

bool Engine::require_fit(const std::vector<Use>& uses) {
  const auto needed = [this] { return store_.in_use_bytes() + meter_.other(); };
  if (needed() > limits_.budget) uses_.end_all_finished_but(uses);
  if (needed() <= limits_.budget) return true;
  Bytes held = store_.in_use_bytes();
  for (const Use& use : uses) held -= store_.at(use.buffer).bytes;
  std::string cause = meter_.other()
                          ? concat("at once, of which ", size_text(meter_.other()), " cannot be swapped")
                          : "in use at once";
  if (held > needed() / 2) {
    cause += concat("; the program still holds ", size_text(held),
                    " of it, perhaps as kept outputs, a key-value cache",
                    store_.state().empty() ? "" : ", views of the weights such as a state_dict has,",
                    " or one large compiled graph");
  }
  if (!in_step() || needed() > tolerated_) refuse(refusal(needed(), cause));
  if (!overrun_ || needed() > overrun_->min_budget) overrun_ = refusal(needed(), cause);
  return false;
}

void Engine::require_room(Bytes bytes, const std::vector<Use>& uses) {
  const auto fits_budget = [&] {
    return mover_.make_room(bytes) || meter_.level() + bytes <= limits_.budget;
  };
  if (closed_ || fits_budget() || !strict_) return;
  uses_.end_all_finished_but(uses);
  if (fits_budget() || !require_fit(uses)) return;
  const HostMemory& host = store_.host();
  const Bytes most_on_host = host.budget() < kUnlimited ? host.budget() : host.capacity();
  refuse(refusal(std::max(limits_.budget + 1, meter_.level() + store_.absent_bytes() - most_on_host),
                 "while " + host_shortage()));
}

BudgetError Engine::refusal(Bytes needed, const std::string& cause, bool op_has_ended) const {
  return {concat("at least ", size_text(needed), " is needed ", cause, " (budget: ",
                 size_text(limits_.budget), "). Raise the budget; the rest of the step may need more",
                 client_.explain(needed, op_has_ended)),
          needed};
}

void Engine::refuse(BudgetError error) {
  was_refused_ = true;
  overrun_.reset();
  throw error;
}

std::string Engine::host_shortage() const {
  const HostMemory& host = store_.host();
  if (host.budget() < kUnlimited) return concat("host_budget holds only ", size_text(host.budget()));
  return concat("the host is close to its memory limit with ", size_text(host.capacity()),
                " pinned, and no host_budget allows more");
}

}  // namespace stepkit::budget
