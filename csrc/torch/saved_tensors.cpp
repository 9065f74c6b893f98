// The hooks that autograd calls with each tensor that it saves, and what they give it to keep.
#include <unordered_set>

#include "torch/step.h"

namespace stepkit::torch {
namespace {

// `origins` is stepkit.torch._compat.origins, which makes autograd behave as it does with no hooks.
struct Hooks {
  explicit Hooks(py::object module)
      : origins(std::move(module)), shard_to_save(origins.attr("shard_to_save")) {}

  const py::object origins, shard_to_save;
  std::shared_ptr<Step> step;  // null while nothing is to be moved
};

// The tensors that custom Functions have asked to save, until autograd does. They are only addresses: one
// that is never saved, as under `no_grad`, at worst gives another tensor an origin that it does not need.
std::unordered_multiset<PyObject*> announced;

void announce_saves(py::handle /* context */, const py::args& tensors) {
  constexpr size_t kMostAnnounced = 1 << 16;
  if (announced.size() > kMostAnnounced) announced.clear();
  for (const py::handle tensor : tensors) {
    if (!tensor.is_none()) announced.insert(tensor.ptr());
  }
}

bool take_announcement(py::handle tensor) {
  const auto found = announced.empty() ? announced.end() : announced.find(tensor.ptr());
  return found != announced.end() && (announced.erase(found), true);
}

class SavedTensor final : public SampledSaves::Save {
 public:
  SavedTensor(const Hooks& hooks, py::handle tensor) : next_node_(invoke(api().next_node_number)) {
    if (hooks.step && hooks.step->wants_saves()) step_ = hooks.step;
    const bool is_announced = take_announcement(tensor);
    const bool is_skipped = step_ && step_->sample_save(tensor);
    if (is_skipped && !is_announced && step_->keeps_given_tensors()) {
      view_.emplace(tensor, false);
    } else {
      const OutsideCompiler untraced;
      const OutsideModes unrecorded;
      is_skipped ? void(view_.emplace(tensor)) : give_to_step(hooks, tensor);
      if (is_announced) origin(hooks.origins, tensor);
      if (!view_->is_the_given_tensor()) note_given(tensor);
    }
    if (is_skipped) layer = step_->layer();
    if (step_) step_->add_sampled(*this);
  }
  SavedTensor(const SavedTensor&) = delete;
  ~SavedTensor() {
    if (next_alike_) next_alike_->previous_alike_ = previous_alike_;
    if (previous_alike_) {
      previous_alike_->next_alike_ = next_alike_;
    } else if (given_) {
      next_alike_ ? void(by_given()[given_.ptr()] = next_alike_) : void(by_given().erase(given_.ptr()));
    }
    drop_view();
  }

  static SavedTensor& in(py::handle capsule) {
    void* const saved = PyCapsule_GetPointer(capsule.ptr(), nullptr);
    if (!saved) throw py::error_already_set();
    return *static_cast<SavedTensor*>(saved);
  }
  static PyObject* pack(const Hooks& hooks, py::handle tensor) {
    return PyCapsule_New(new SavedTensor(hooks, tensor), nullptr, [](PyObject* self) { delete &in(self); });
  }

  py::object unpack(const Hooks& hooks) {
    const bool is_skipped = step_ && step_->sample_restore(*this);
    const bool is_simple = is_skipped && view_ && !origin_ && !dtensor_ && is_plain_tensor(view_->tensor());
    if (is_simple && !view_->has_changed()) return view_->lend();
    const OutsideCompiler untraced;
    const OutsideModes unrecorded;
    if (step_ && origin_) step_->put_hooks_back();  // a custom Function's backward is running
    if (replacement_) return replacement_();
    // Hooks switch off autograd's own check for changes.
    if (view_->has_changed()) refuse(hooks);
    if (weights_) step_->fetch(weights_);
    py::object tensor = step_ && !is_skipped ? step_->restore(*view_, layer) : view_->lend();
    if (dtensor_) tensor = dtensor_.attr("around")(tensor);
    return origin_ ? origin_.attr("as_restored")(tensor) : tensor;
  }

  py::object detach() override {
    py::object given = view_->detach();
    if (given) note_given(given);
    return given;
  }
  KeptView& view() override { return *view_; }

  // From now on `unpack()` gives the tensor.
  void replace(py::object unpack) { replacement_ = std::move(unpack), drop_view(); }
  bool is_replaced() const { return !view_; }

  // The Origin (see _compat/origins.py) of each live save of `tensor`. Missing ones are made.
  static py::list origins_of(const py::object& origins, py::handle tensor) {
    py::list found;
    const auto first = by_given().find(checked(PyWeakref_NewRef(tensor.ptr(), nullptr)).ptr());
    if (first == by_given().end()) return found;
    const CollectorPaused no_other_dies;
    for (SavedTensor* each = first->second; each; each = each->next_alike_)
      found.append(each->origin(origins, tensor));
    return found;
  }

 private:
  // By a tensor's weak reference: its latest save, which heads a list linked by `next_alike_`. The map is
  // leaked, since graphs are freed until the process ends.
  static std::unordered_map<PyObject*, SavedTensor*>& by_given() {
    static auto& all = *new std::unordered_map<PyObject*, SavedTensor*>;
    return all;
  }

  void give_to_step(const Hooks& hooks, py::handle tensor) {
    const py::object shard = step_ && !is_plain_tensor(tensor) ? hooks.shard_to_save(tensor) : py::none();
    view_.emplace(shard.is_none() ? tensor : py::handle(shard));
    if (!step_) return;
    if (!shard.is_none()) dtensor_ = hooks.origins.attr("SavedDTensor")(tensor);
    if (dtensor_ || is_plain_tensor(tensor))
      step_->save(*view_, dtensor_ ? py::handle(shard) : tensor, tensor);
    else
      weights_ = step_->adopt_views_in(view_->tensor());
    layer = step_->note_saved(tensor, *view_);
  }

  // Python reuses a tensor's weak reference while that lives, so its address identifies the tensor.
  void note_given(py::handle tensor) {
    given_ = checked(PyWeakref_NewRef(tensor.ptr(), nullptr));
    PyObject_GC_UnTrack(given_.ptr());  // it has no callback, so it is in no cycle
    next_alike_ = std::exchange(by_given()[given_.ptr()], this);
    if (next_alike_) next_alike_->previous_alike_ = this;
  }

  void drop_view() {
    if (step_) step_->remove_sampled(*this);
    view_.reset();
  }

  const py::object& origin(const py::object& origins, py::handle tensor) {
    return origin_ ? origin_ : origin_ = origins.attr("Origin")(tensor, next_node_);
  }

  void refuse(const Hooks& hooks) const {
    const py::handle tensor = view_->tensor();
    const bool has_shape = tensor.attr("is_nested").ptr() == Py_False;
    hooks.origins.attr("refuse_changed")(tensor.attr("dtype"),
                                         has_shape ? tensor.attr("shape") : py::object(py::tuple()),
                                         version_of(tensor), view_->version());
  }

  std::shared_ptr<Step> step_;
  std::optional<KeptView> view_;
  py::object next_node_;  // autograd's next node number at the time of the save
  py::object given_;      // a weak reference, since a strong one would keep its memory on the device
  py::object weights_;    // the views of weights inside a saved tensor of a subclass
  py::object origin_, dtensor_, replacement_;
  SavedTensor *previous_alike_ = nullptr, *next_alike_ = nullptr;
};

// Each tensor that is saved with the two functions keeps them alive.
py::tuple functions_of(const std::shared_ptr<Hooks>& hooks) {
  const auto pack = [hooks](const Arguments& given) { return SavedTensor::pack(*hooks, given.first()); };
  const auto unpack = [hooks](const Arguments& given) {
    return SavedTensor::in(given.first()).unpack(*hooks).release().ptr();
  };
  return py::make_tuple(callable(pack), callable(unpack));
}

}  // namespace

void bind_saved_tensors(py::module_& module) {
  py::class_<Hooks, std::shared_ptr<Hooks>>(module, "SavedTensorHooks", py::module_local())
      .def(py::init<py::object>(), "origins"_a)
      .def("functions", functions_of)
      .def(
          "give_to",
          [](Hooks& self, std::optional<std::shared_ptr<Step>> step) {
            if (self.step) self.step->put_hooks_back();  // the step may be ending inside its backward pass
            self.step = step.value_or(nullptr);
          },
          "step"_a);
  module.def(
      "is_replaced", [](py::handle packed) { return SavedTensor::in(packed).is_replaced(); }, "packed"_a);
  module.def("announce_saves", announce_saves, "context"_a);
  // Returns a function that calls `set_data`. It is native, so that the compiler and torch function modes see
  // only `set_data`.
  module.def(
      "after_detaching_saves",
      [](const py::object& set_data) {
        return callable([set_data](const Arguments& arguments) {
          return SampledSaves::detach_in_all_steps(), arguments.pass_to(set_data);
        });
      },
      "set_data"_a);
  module.def("origins_of", SavedTensor::origins_of, "origins"_a, "tensor"_a);
  module.def(
      "replace_saved_tensor",
      [](py::handle packed, py::object unpack) { SavedTensor::in(packed).replace(std::move(unpack)); },
      "packed"_a, "unpack"_a);
}

}  // namespace stepkit::torch
