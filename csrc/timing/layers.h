// Forward, backward and recomputation time for numbered layers.
//
// Autograd numbers its nodes in the order in which a thread makes them. Noting that count whenever a layer is
// entered or left tells, later, which call made any node. Backward is told when it reaches a call's nodes.
#pragma once

#include <functional>

#include "timing/phases.h"

namespace stepkit::timing {

// One forward call of a layer.
struct Visit {
  int layer;
  std::shared_ptr<const Visit> caller;
};
using VisitRef = std::shared_ptr<const Visit>;

// Says which call made each node of one thread. It keeps only the latest calls, of the latest steps.
class Authorship {
 public:
  // From this node on, they are made by `author`; null is outside any layer.
  void note(uint64_t first_node, const VisitRef& author, int64_t step);
  // Nodes that were made with no layer entered or left between them have the same turn.
  size_t turn_of(uint64_t node) const;
  VisitRef author_of(size_t turn) const { return turn ? turns_[turn - 1].author : nullptr; }
  bool empty() const { return turns_.empty(); }

 private:
  struct Turn {
    uint64_t first_node;
    VisitRef author;
    int64_t step;
  };
  std::deque<Turn> turns_;
};

// One run of autograd, with those that it starts in turn.
struct Pass {
  CallRef backward, recompute, exchange;
  VisitRef reached;
  std::vector<std::pair<const Visit*, CallRef>> path;  // from the outermost caller to `reached`
  std::unordered_map<VisitRef, CallRef> calls;
  int recomputing = 0;
  // Set between recomputed layers: what follows is more recomputation, or else it was backward already.
  StampRef recomputed_until;
  int region_thread = -1;  // that is in a region
  bool over = false;
};
using PassRef = std::shared_ptr<Pass>;

// Not thread-safe: threads take turns.
class Layers {
 public:
  Layers(Recorder& recorder, std::function<StampRef()> now)
      : recorder_(recorder), phases_(recorder), now_(std::move(now)) {}

  Phases& phases() { return phases_; }

  // `next_node` is autograd's count in this thread. With a pass, the layer is being recomputed for it.
  void enter(int layer, uint64_t next_node, const PassRef& pass);
  void leave(uint64_t next_node);
  // The innermost layer that this thread is in, or -1.
  int current_layer();
  VisitRef current_visit();

  // A region is all of one checkpoint's recomputation, for the call that made the checkpoint. False if this
  // thread is recomputing already.
  bool begin_region(const PassRef& pass, const VisitRef& owner, uint64_t next_node);
  // Does nothing if there is none, or while a layer is running inside it.
  void end_region(Pass& pass);

  PassRef begin_backward();
  // The pass that this thread began, or else the latest: on a GPU, autograd has threads of its own.
  PassRef current_pass() const;
  // This thread's, or if it has run no layer, that of the last one that did.
  const Authorship& authorship();
  void reach(Pass& pass, const VisitRef& visit);
  // The rest of the pass is spent waiting for other processes' gradients.
  void begin_exchange(Pass& pass);
  void end_backward(const PassRef& pass, uint64_t next_node);

 private:
  struct Frame {
    VisitRef visit;
    CallRef call;
  };
  struct Thread {
    std::vector<Frame> frames;
    CallRef forward;  // the phase around the frames, unless they are recomputed
    PassRef pass;     // if they are
    Authorship authorship;
  };

  Thread& this_thread();
  StampRef now_at_end();
  void begin_recompute(Pass& pass, const StampRef& at);
  void settle_recompute(Pass& pass);
  void shorten_path(Pass& pass, size_t length, const StampRef& at);

  Recorder& recorder_;
  Phases phases_;
  std::function<StampRef()> now_;
  std::unordered_map<int, Thread> threads_;
  int last_author_ = -1;
  std::vector<PassRef> passes_;
};

}  // namespace stepkit::timing
