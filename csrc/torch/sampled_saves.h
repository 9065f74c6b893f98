// The tensors that autograd has saved since a step began sampling. See budget/engine/passive.cpp.
//
// A passive step keeps each tensor as autograd gave it, which is much quicker than detaching it. But a node
// that saves its own output then forms a reference cycle, and the saved tensor would follow a later
// `tensor.data = ...`. So the tensors are detached as soon as the step departs, ends, or gives any tensor new
// data.
#pragma once

#include "torch/storage.h"

namespace stepkit::torch {

class SampledSaves {
 public:
  struct Save {
    // Detaches the saved tensor, as an active step does at once. Returns the tensor it replaced, or null.
    virtual py::object detach() = 0;
    virtual KeptView& view() = 0;
    Address layer = 0;
    size_t place = SIZE_MAX;
    bool was_restored = false;

   protected:
    ~Save() = default;
  };

  explicit SampledSaves(py::object without_transforms) : without_transforms_(std::move(without_transforms)) {
    all().insert(this);
  }
  SampledSaves(const SampledSaves&) = delete;
  ~SampledSaves() { all().erase(this); }

  void add(Save& save) { save.place = saves_.size(), saves_.push_back(&save), ++alive_; }
  // Returns whether the save was in this list. Any save may be passed.
  bool remove(const Save& save) {
    if (save.place >= saves_.size() || saves_[save.place] != &save) return false;
    return saves_[save.place] = nullptr, --alive_, true;
  }
  void clear() { saves_.clear(), detached_ = 0, alive_ = 0; }
  int64_t alive() const { return alive_; }
  // The oldest comes first. Those that have died are null.
  const std::vector<Save*>& saves() const { return saves_; }

  // Saves may die during the loop, since detaching can free a graph that only a cycle kept alive.
  void detach_all() {
    if (alive_ == 0 || detached_ == saves_.size()) return;
    const OutsideCompiler untraced;
    const OutsideModes unrecorded;
    const Entered untransformed(invoke(without_transforms_));
    while (detached_ < saves_.size()) {
      if (Save* const save = saves_[detached_++]) save->detach();
    }
  }
  // A graph that dies may take a budget with it, and so change the set.
  static void detach_in_all_steps() {
    for (SampledSaves* const each : std::set(all())) all().count(each) ? each->detach_all() : void();
  }

 private:
  // It is leaked, since budgets are freed until the process ends.
  static std::set<SampledSaves*>& all() {
    static auto& instances = *new std::set<SampledSaves*>;
    return instances;
  }

  const py::object without_transforms_;
  std::vector<Save*> saves_;
  size_t detached_ = 0;
  int64_t alive_ = 0;
};

}  // namespace stepkit::torch
