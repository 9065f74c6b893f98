// The step's part in the passive mode: see budget/engine/passive.cpp.
#include "torch/graph.h"
#include "torch/step.h"

namespace stepkit::torch {

// Tried once a step, as soon as the first layers have shown the kind of step and whether the tape is wanted.
void Step::begin_sampling() {
  if (has_tried_sampling_ || awaits_first_save_ || !passes_.empty() || !swapper_->engine().has_saved())
    return;
  has_tried_sampling_ = true;
  // A passive step does not switch the torch function mode off for the layers that need that.
  const bool has_mode =
      recomputer_ && swapper_->engine().is_following() && recomputer_.attr("sees_calls").cast<bool>();
  if (has_mode || (tape_ && tape_->has_deferred)) return;
  Swapper::Exclusive(*swapper_)->begin_sampling();
  skips_gradients_ = weights_ && is_passive();
}

// Called before work that a passive step could not make up for later. A passive step becomes active. A
// recorded step drops its samples, so that no step that follows it is passive.
void Step::require_active() {
  if (swapper_->engine().is_sampling()) Swapper::Exclusive(*swapper_)->drop_samples();
}

bool Step::sample(Hook hook, Bytes bytes) {
  if (!swapper_->engine().is_sampling() || !wants_saves()) return false;
  std::optional<OutsideCompiler> untraced;
  if (swapper_->device != kCpu) untraced.emplace();  // Python is asked for the stream
  if (hook == Hook::kEnd) return swapper_->sample(budget::Engine::kLastSample);
  return swapper_->sample(mix_hash(mix_hash(static_cast<uint64_t>(hook), bytes), sampled_.alive()));
}

bool Step::sample_save(py::handle tensor) {
  if (!swapper_->engine().is_sampling()) return false;
  std::optional<OutsideCompiler> untraced;
  if (is_capturing_) untraced.emplace();
  const StorageMemory* const memory =
      is_plain_tensor(tensor) ? storages_->layout.memory_under(tensor) : nullptr;
  // Tensors saved during a CUDA graph's capture must never be registered, and `register_sampled_saves` could
  // not tell them from the others.
  if (!memory || (is_capturing_ && holds(is_capturing_))) return require_active(), false;
  const bool is_skipped = sample(Hook::kSave, memory->bytes);
  if (is_skipped && storages_->counts_cpu && !memory->is_allocator_s_own()) {
    const OutsideModes unrecorded;
    const py::object storage = storage_of(tensor);
    if (storage && is_tensors_memory(tensor, storage, *memory)) storages_->count(storage, *memory);
  }
  return is_skipped;
}

// Samples the bytes of the leaves that will get gradients, since backward can make those with no restore, and
// so no sample, in between. The walk of the graph is skipped if a gradient for every weight would fit.
void Step::sample_backward(py::handle outputs, bool accumulates) {
  if (!weights_ || !swapper_->engine().is_sampling()) return;
  const bool is_skipped = sample(Hook::kBackward, accumulates);
  if (!accumulates) return;
  if (is_skipped) {
    const Swapper::Exclusive engine(*swapper_, Swapper::Exclusive::kStayingPassive);
    if (engine->waive_sample(engine->state_bytes())) return;
  }
  Bytes leaf_bytes = 0;
  for (const py::object& node : Graph(outputs).accumulators) {
    const py::object leaf = py::getattr(node, variable_name_, py::none());
    const StorageMemory* const memory =
        is_plain_tensor(leaf) ? storages_->layout.memory_under(leaf) : nullptr;
    leaf_bytes += memory ? memory->bytes : 1;
  }
  sample(Hook::kGradients, leaf_bytes);
}

bool Step::finish(bool succeeded) {
  skips_gradients_ &= succeeded;
  // A tensor that outlives the step has to be registered.
  if (!succeeded || sampled_.alive() > 0) require_active();
  if (has_dropped_graph_ && swapper_->engine().is_sampling())
    Swapper::Exclusive(*swapper_, Swapper::Exclusive::kStayingPassive)->note_dropped_graph();
  return sample(Hook::kEnd);
}

void Step::become_active() {
  const OutsideCompiler untraced;
  const OutsideModes unrecorded;
  const DeferredSignals deferred;
  std::exception_ptr failure;
  try {
    sampled_.detach_all();
    if (std::exchange(skips_gradients_, false) && backward_passes > passes_before_step_) {
      weights_.attr("adopt_gradients")();
      for (const BackwardPass& pass : std::vector(passes_)) weights_.attr("hook_gradients")(pass.outputs);
    }
  } catch (...) {
    failure = std::current_exception();
  }
  register_sampled_saves();
  if (failure) std::rethrow_exception(failure);
}

// Inputs are registered like activations, since the original tensor, which tells them apart, may be gone.
// Neither moves before the program has let go of it.
void Step::register_sampled_saves() {
  const CollectorPaused no_view_dies;
  const Swapper::Exclusive engine(*swapper_, Swapper::Exclusive::kStayingPassive);
  for (SampledSaves::Save* const save : sampled_.saves()) {
    KeptView* const view = save ? &save->view() : nullptr;
    const py::object storage = view && !view->handle() ? storage_of(view->tensor()) : py::object();
    if (!storage) continue;
    HandleRef handle = storages_->find(storage);
    const bool is_weight = view->is_the_given_tensor() || swapper_->unmanaged.has(storage);
    if (!handle && !is_weight && storages_->can_be_freed(storages_->layout.memory_of(storage))) {
      Storage& record = Storage::of(handle = storages_->add(std::make_unique<Storage>(*storages_, storage)));
      engine->add(record.id, record.memory().bytes, budget::Engine::Origin::kResident);
      record.note_saved_by(layers_[save->layer].saved);
    }
    view->attach(std::move(handle));
  }
  sampled_.clear();
  engine->end_passive();
}

}  // namespace stepkit::torch
