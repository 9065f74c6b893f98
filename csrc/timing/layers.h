// Forward, backward and recomputation time for numbered layers.
//
// Autograd numbers each thread's nodes in order. Noting that count whenever a layer is entered or left shows
// which call made each node. In backward, hooks call `reach` on coming to another call's nodes.
#pragma once

#include <functional>

#include "timing/phases.h"

namespace stepkit::timing {

// One forward call of a layer.
struct ForwardCall {
  int layer;
  std::shared_ptr<const ForwardCall> caller;
};
using ForwardCallRef = std::shared_ptr<const ForwardCall>;

// Maps one thread's node numbers to the calls that made them. Old calls are forgotten.
class NodeOwners {
 public:
  // `owner` makes the nodes from `first_node` on; null means no layer.
  void note(uint64_t first_node, const ForwardCallRef& owner, int64_t step);
  // Nodes that were made with no layer entered or left between them have the same range.
  size_t range_of(uint64_t node) const;
  ForwardCallRef owner_of(size_t range) const { return range ? ranges_[range - 1].owner : nullptr; }
  bool empty() const { return ranges_.empty(); }

 private:
  struct Range {
    uint64_t first_node;
    ForwardCallRef owner;
    int64_t step;
  };
  std::deque<Range> ranges_;
};

// One backward pass, including any nested in it.
struct BackwardPass {
  CallRef backward, recompute, exchange;
  ForwardCallRef reached;
  std::vector<std::pair<const ForwardCall*, CallRef>> path;  // from the outermost caller to `reached`
  std::unordered_map<ForwardCallRef, CallRef> calls;
  int recomputing = 0;
  // When the last recomputed layer ended. Backward resumes from then, unless more recomputation follows.
  StampRef recomputed_until;
  int checkpoint_thread = -1;  // the thread that is recomputing a checkpoint
  bool over = false;
};
using BackwardPassRef = std::shared_ptr<BackwardPass>;

// A row beside the phases, for whose time everything that was running in its thread is paused.
struct Interruption {
  CallRef row;
  std::vector<CallRef> paused;  // from the innermost; if there are none, the row is a phase
};

// Not thread-safe.
class Layers {
 public:
  Layers(Recorder& recorder, std::function<StampRef()> now)
      : recorder_(recorder), phases_(recorder), now_(std::move(now)) {}

  Phases& phases() { return phases_; }

  // `next_node` is autograd's count in this thread. `pass` is null unless the layer is being recomputed.
  // `phase` is for an outermost layer that is not.
  void enter(int layer, uint64_t next_node, const BackwardPassRef& pass, const std::string& phase);
  void leave(uint64_t next_node);
  // The innermost layer that this thread is in, or -1.
  int current_layer();
  ForwardCallRef current_forward();

  // Times a checkpoint's whole recomputation under `owner`, the call that made it. Returns false if a
  // recomputation is already being timed.
  bool begin_checkpoint(const BackwardPassRef& pass, const ForwardCallRef& owner, uint64_t next_node);
  // Does nothing outside a checkpoint, or while a layer is running inside one.
  void end_checkpoint(BackwardPass& pass);

  BackwardPassRef begin_backward();
  // The pass that this thread began, or else the latest: on a GPU, autograd has threads of its own.
  BackwardPassRef current_pass() const;
  // For this thread or, if it has run no layer, for the last thread that has.
  const NodeOwners& node_owners();
  void reach(BackwardPass& pass, const ForwardCallRef& forward_call);
  // The rest of the pass is spent waiting for other processes' gradients.
  void begin_exchange(BackwardPass& pass);
  void end_backward(const BackwardPassRef& pass, uint64_t next_node);

  Interruption interrupt(const std::string& name);
  void end_interruption(const Interruption& interruption);

 private:
  struct Frame {
    ForwardCallRef forward_call;
    CallRef call;
  };
  struct Thread {
    std::vector<Frame> frames;
    CallRef forward;       // the frames' phase; null during recomputation
    BackwardPassRef pass;  // set only during recomputation
    NodeOwners node_owners;
  };

  Thread& this_thread();
  StampRef now_at_end();
  void begin_recompute(BackwardPass& pass, const StampRef& at);
  void end_recompute(BackwardPass& pass);
  void shorten_path(BackwardPass& pass, size_t length, const StampRef& at);

  Recorder& recorder_;
  Phases phases_;
  std::function<StampRef()> now_;
  std::unordered_map<int, Thread> threads_;
  int last_forward_thread_ = -1;
  std::vector<BackwardPassRef> passes_;
};

}  // namespace stepkit::timing
