#include "timing/layers.h"

#include <algorithm>
#include <stdexcept>

namespace stepkit::timing {
namespace {

// Two for each call of a layer.
constexpr size_t kMostRanges = 1 << 17;
// A graph may be made in one step and backpropagated in a later one.
constexpr int64_t kStepsKept = 16;

}  // namespace

void NodeOwners::note(uint64_t first_node, const ForwardCallRef& owner, int64_t step) {
  if (!ranges_.empty() && ranges_.back().first_node >= first_node) ranges_.pop_back();
  ranges_.push_back({first_node, owner, step});
  while (ranges_.size() > kMostRanges || ranges_.front().step < step - kStepsKept) ranges_.pop_front();
}

size_t NodeOwners::range_of(uint64_t node) const {
  const auto is_before = [](uint64_t number, const auto& range) { return number < range.first_node; };
  return static_cast<size_t>(std::upper_bound(ranges_.begin(), ranges_.end(), node, is_before) -
                             ranges_.begin());
}

Layers::Thread& Layers::this_thread() {
  constexpr size_t kMostIdleThreads = 16;
  return thread_entry(threads_, kMostIdleThreads, [&](const auto& entry) {
    return entry.second.frames.empty() && entry.first != last_forward_thread_;
  });
}

// Ignores a GPU failure, so as not to hide the model's own error. The next `enter` reports it anyway.
StampRef Layers::now_at_end() {
  try {
    return now_();
  } catch (const std::runtime_error&) {
    return recorder_.clock().now({kCpu, 0});
  }
}

ForwardCallRef Layers::current_forward() {
  const Thread& thread = this_thread();
  return thread.frames.empty() ? nullptr : thread.frames.back().forward_call;
}

int Layers::current_layer() {
  const ForwardCallRef call = current_forward();
  return call ? call->layer : -1;
}

bool Layers::begin_checkpoint(const BackwardPassRef& pass, const ForwardCallRef& owner, uint64_t next_node) {
  if (pass->over || pass->exchange || pass->recomputing || !this_thread().frames.empty()) return false;
  const StampRef at = now_();
  end_recompute(*pass);
  begin_recompute(*pass, at);
  const CallRef& phase = pass->recompute;
  Thread& thread = this_thread();
  thread.frames.push_back(
      {owner, owner ? recorder_.open(phase, owner->layer, "", phase->thread, at) : phase});
  thread.node_owners.note(next_node, owner, recorder_.steps_seen());
  pass->checkpoint_thread = thread_number();
  return true;
}

void Layers::end_checkpoint(BackwardPass& pass) {
  if (pass.checkpoint_thread < 0 || threads_[pass.checkpoint_thread].frames.size() != 1) return;
  const StampRef at = now_at_end();
  Thread& thread = threads_[std::exchange(pass.checkpoint_thread, -1)];
  if (thread.frames.back().forward_call) recorder_.close(thread.frames.back().call, at);
  thread.frames.clear();
  --pass.recomputing;
  pass.recomputed_until = at;
  end_recompute(pass);
}

const NodeOwners& Layers::node_owners() {
  const NodeOwners& own = this_thread().node_owners;
  return own.empty() && last_forward_thread_ >= 0 ? threads_[last_forward_thread_].node_owners : own;
}

void Layers::enter(int layer, uint64_t next_node, const BackwardPassRef& pass, const std::string& phase) {
  const StampRef at = now_();
  Thread& thread = this_thread();
  Frame outer;
  if (!thread.frames.empty()) {
    outer = thread.frames.back();
  } else if (pass && !pass->exchange) {
    begin_recompute(*pass, at);
    thread.pass = pass;
    outer = {pass->reached, pass->recompute};
  } else {
    outer.call = thread.forward = phases_.begin(phase, at);
    last_forward_thread_ = thread_number();
  }
  const auto forward_call =
      std::make_shared<const ForwardCall>(ForwardCall{layer, std::move(outer.forward_call)});
  thread.frames.push_back({forward_call, recorder_.open(outer.call, layer, "", outer.call->thread, at)});
  thread.node_owners.note(next_node, forward_call, recorder_.steps_seen());
}

void Layers::leave(uint64_t next_node) {
  const StampRef at = now_at_end();
  Thread& thread = this_thread();
  const CallRef call = std::move(thread.frames.back().call);
  thread.frames.pop_back();
  thread.node_owners.note(next_node, thread.frames.empty() ? nullptr : thread.frames.back().forward_call,
                          recorder_.steps_seen());
  recorder_.close(call, at);
  if (thread.frames.empty()) {
    if (const BackwardPassRef pass = std::exchange(thread.pass, nullptr)) {
      --pass->recomputing;
      pass->recomputed_until = at;
    } else {
      phases_.end(std::exchange(thread.forward, nullptr), at);
    }
  }
}

BackwardPassRef Layers::begin_backward() {
  const auto pass = std::make_shared<BackwardPass>();
  pass->backward = phases_.begin("backward", now_());
  passes_.push_back(pass);
  return pass;
}

BackwardPassRef Layers::current_pass() const {
  for (const BackwardPassRef& pass : passes_) {
    if (pass->backward->thread == thread_number()) return pass;
  }
  return passes_.empty() ? nullptr : passes_.back();
}

void Layers::begin_recompute(BackwardPass& pass, const StampRef& at) {
  if (pass.recomputing++ || std::exchange(pass.recomputed_until, nullptr)) return;
  for (auto entry = pass.path.rbegin(); entry != pass.path.rend(); ++entry)
    recorder_.pause(entry->second, at);
  recorder_.pause(pass.backward, at);
  if (pass.recompute) {
    recorder_.resume(pass.recompute, at);
  } else {
    pass.recompute = phases_.open_part("recompute", pass.backward->thread, at);
  }
}

void Layers::end_recompute(BackwardPass& pass) {
  const StampRef at = std::exchange(pass.recomputed_until, nullptr);
  if (!at) return;
  recorder_.pause(pass.recompute, at);
  recorder_.resume(pass.backward, at);
  for (const auto& entry : pass.path) recorder_.resume(entry.second, at);
}

void Layers::shorten_path(BackwardPass& pass, size_t length, const StampRef& at) {
  for (; pass.path.size() > length; pass.path.pop_back()) recorder_.pause(pass.path.back().second, at);
}

void Layers::reach(BackwardPass& pass, const ForwardCallRef& forward_call) {
  end_checkpoint(pass);
  if (pass.over || pass.exchange || pass.recomputing) return;
  end_recompute(pass);
  if (forward_call == pass.reached) return;
  const StampRef at = now_();
  std::vector<const ForwardCallRef*> wanted;
  for (const ForwardCallRef* link = &forward_call; *link; link = &(*link)->caller) wanted.push_back(link);
  size_t shared = 0;
  for (; shared < pass.path.size() && !wanted.empty(); ++shared, wanted.pop_back()) {
    if (pass.path[shared].first != wanted.back()->get()) break;
  }
  shorten_path(pass, shared, at);
  for (; !wanted.empty(); wanted.pop_back()) {
    const ForwardCallRef& next = *wanted.back();
    CallRef& call = pass.calls[next];
    if (call) {
      recorder_.resume(call, at);
    } else {
      const CallRef& outer = pass.path.empty() ? pass.backward : pass.path.back().second;
      call = recorder_.open(outer, next->layer, "", outer->thread, at);
    }
    pass.path.emplace_back(next.get(), call);
  }
  pass.reached = forward_call;
}

void Layers::begin_exchange(BackwardPass& pass) {
  if (pass.over || pass.exchange) return;
  end_checkpoint(pass);
  const StampRef at = now_();
  end_recompute(pass);
  shorten_path(pass, 0, at);
  recorder_.pause(pass.backward, at);
  pass.exchange = phases_.open_part("all-reduce", pass.backward->thread, at);
}

void Layers::end_backward(const BackwardPassRef& pass, uint64_t next_node) {
  end_checkpoint(*pass);
  pass->over = true;
  if (NodeOwners& own = this_thread().node_owners; !own.empty())
    own.note(next_node, nullptr, recorder_.steps_seen());
  passes_.erase(std::find(passes_.begin(), passes_.end(), pass));
  const StampRef at = now_at_end();
  end_recompute(*pass);
  shorten_path(*pass, 0, at);
  for (const auto& entry : pass->calls) recorder_.close(entry.second, at);
  for (const CallRef& part : {pass->recompute, pass->exchange}) {
    if (part) recorder_.close(part, at);
  }
  phases_.end(pass->backward, at);
}

Interruption Layers::interrupt(const std::string& name) {
  const StampRef at = now_();
  Interruption made;
  const auto pause = [&](const CallRef& call) {
    if (call && call->running_since) recorder_.pause(made.paused.emplace_back(call), at);
  };
  const Thread& thread = this_thread();
  for (auto frame = thread.frames.rbegin(); frame != thread.frames.rend(); ++frame) pause(frame->call);
  pause(thread.forward);
  if (const BackwardPassRef pass = thread.forward ? nullptr : current_pass()) {
    if (!pass->recomputing) end_recompute(*pass);
    for (auto entry = pass->path.rbegin(); entry != pass->path.rend(); ++entry) pause(entry->second);
    for (const CallRef& phase : {pass->backward, pass->recompute, pass->exchange}) pause(phase);
  }
  made.row =
      made.paused.empty() ? phases_.begin(name, at) : phases_.open_part(name, made.paused.back()->thread, at);
  return made;
}

void Layers::end_interruption(const Interruption& interruption) {
  const StampRef at = now_at_end();
  if (interruption.paused.empty()) return phases_.end(interruption.row, at);
  recorder_.close(interruption.row, at);
  for (const CallRef& call : interruption.paused) recorder_.resume(call, at);
}

}  // namespace stepkit::timing
