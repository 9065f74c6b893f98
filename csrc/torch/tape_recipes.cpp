// The part of the tape that writes recipes, and holds what they start from.
#include "torch/tape.h"

namespace stepkit::torch {
namespace {

// The tuple for Recipe::Input::layout.
py::tuple layout_of(py::handle tensor) {
  const Attributes& names = attribute();
  return py::make_tuple(py::getattr(tensor, names.dtype), py::getattr(tensor, names.requires_grad),
                        call_method(tensor, names.storage_offset), py::getattr(tensor, names.shape),
                        call_method(tensor, names.stride));
}

// `flags` is indexed by the value numbers of the step that was planned, which may have had fewer values.
bool is_flagged(const std::vector<char>& flags, const Value& value) {
  return static_cast<size_t>(value.number) < flags.size() && flags[static_cast<size_t>(value.number)];
}

}  // namespace

// Fills in all but the held inputs and the outputs. Null if an input cannot be described.
std::shared_ptr<Recipe> Tape::write_recipe(const RunningCall& call, const Role& role, py::handle function,
                                           const CallArguments& arguments) try {
  const auto recipe = std::make_shared<Recipe>();
  for (const Operand& input : call.inputs) {
    const py::handle t = input.seen.tensor;
    const Attributes& names = attribute();
    if (call_method(t, names.is_conj).ptr() == Py_True || call_method(t, names.is_neg).ptr() == Py_True)
      return nullptr;
    recipe->inputs.push_back({input.value, nullptr, layout_of(t)});
  }
  std::tie(recipe->args, recipe->kwargs) = arguments.without_tensors([&](PyObject* tensor) -> py::object {
    for (size_t i = 0; i < call.inputs.size(); ++i) {
      if (call.inputs[i].seen.tensor.ptr() != tensor) continue;
      while (input_stand_ins_.size() <= i) input_stand_ins_.push_back(make_input_(input_stand_ins_.size()));
      return input_stand_ins_[i];
    }
    return storage_of(tensor) ? ask("copy_statistic", py::handle(tensor))
                              : py::reinterpret_borrow<py::object>(tensor);
  });
  if (arguments.tensors.empty()) recipe->kwargs = ask("with_device", recipe->kwargs);
  recipe->settings = replayer.read_settings();
  recipe->function = role.leaves_unwritten ? ask("zeroing_unwritten", function)
                                           : py::reinterpret_borrow<py::object>(function);
  if (role.is_random)
    recipe->generator_state = ask("generator_state", function, recipe->args, recipe->kwargs);
  recipe->is_in_place = call.is_in_place, recipe->has_gradients = call.has_gradients;
  recipe->key = call.entry.key;
  recipe->order = ++recipes_;
  return recipe;
} catch (const py::error_already_set& error) {
  if (!error.matches(PyExc_RuntimeError)) throw;
  return nullptr;  // a nested tensor has no strides
}

// Keeps an input alive for replays. With `stay` it is not made a buffer: that is for an input that the
// program keeps anyway, so that swapping it would free nothing.
std::shared_ptr<KeptView> Tape::hold(const Operand& input, bool stay) {
  Value& value = *input.value;
  if (std::shared_ptr<KeptView> held = value.held.lock()) return held;
  const auto held = std::make_shared<KeptView>(input.seen.tensor);
  value.held = held;
  const HandleRef known = storages_->find(input.seen.storage);
  held->attach(known || stay || value.bytes < kSmallestOutput ? known : storages_->hold(input.seen.storage));
  values_.logged(value)->is_replay_input = true;
  if (!held->handle()) return held;
  values_.logged(value)->buffer = held->handle()->slot.id;
  Storage::of(held->handle()).replays_view = held;
  return held;
}

// Does nothing unless the plan recomputes the value.
void Tape::give_recipe(const ValueRef& value, const std::shared_ptr<Recipe>& recipe,
                       const budget::CallPlan& plan, size_t call) {
  if (!is_flagged(plan.is_recomputed, *value) || !values_.logged(*value)->can_be_made) return;
  if (!recipe->alive) recipe->alive = any_recipe_.lock();
  if (!recipe->alive) any_recipe_ = recipe->alive = std::make_shared<char>();
  value->recipe = recipe;
  value->needed_until = plan.last_replay[call];
  value->discards_left = plan.discards[static_cast<size_t>(value->number)];
  offer_for_discard(value);
}

// Holds the inputs that have no recipe, and gives the call's recipe to its outputs.
void Tape::keep_recipe(RunningCall& call) {
  const size_t number = values_.log->calls.size();
  const budget::CallPlan* plan = plan_for(number, call.entry.key);
  if (!plan || !plan->is_replayed[number] || (call.is_in_place && !call.inputs[0].value->recipe)) return;
  for (size_t i = 0; i < call.inputs.size(); ++i) {
    Value& value = *call.inputs[i].value;
    value.first_reader = std::min(value.first_reader, static_cast<int>(number));
    value.needed_until = std::max(value.needed_until, plan->last_replay[number]);
    if (value.recipe) continue;
    call.recipe->inputs[i].held = hold(call.inputs[i], is_flagged(plan->index->is_lasting, value));
    if (!(plan = plan_for(number, call.entry.key))) return;  // another thread may have replaced the plan
  }
  call.recipe->growth = call.entry.growth;
  for (const Made& made : call.made) {
    if (made.value->number != call.entry.mask || !plan->packs_masks)
      give_recipe(made.value, call.recipe, *plan, number);
  }
}

// No plan has asked for an early call's inputs yet, so they are held where they are, and not made buffers.
void Tape::keep_early_recipe(RunningCall& call) {
  for (size_t i = 0; i < call.inputs.size(); ++i) call.recipe->inputs[i].held = hold(call.inputs[i], true);
  call.recipe->growth = call.entry.growth;
  if (!call.is_in_place) early_recipe_ = call.recipe;
}

void Tape::give_early_recipe() {
  const std::shared_ptr<Recipe> recipe = std::exchange(early_recipe_, nullptr);
  const budget::CallPlan* const plan = recipe ? plan_for(0, recipe->key) : nullptr;
  if (!plan || !plan->is_replayed[0]) return;
  const auto can_be_read = [&](const Recipe::Input& input) {
    return values_.logged(*input.value)->can_be_read && input.value->readable_from <= 0;
  };
  if (!std::all_of(recipe->inputs.begin(), recipe->inputs.end(), can_be_read)) return;
  for (const Recipe::Input& input : recipe->inputs)
    input.value->first_reader = 0, input.value->needed_until = plan->last_replay[0];
  for (const Recipe::Output& output : recipe->outputs) {
    if (const ValueRef value = output.value.lock()) give_recipe(value, recipe, *plan, 0);
  }
}

// Logs the call's packed mask. A new call's mask is found only after its save, so only later runs pack it.
void Tape::enter_mask(RunningCall& call) {
  const auto is_mask = [&](const Made& made) {
    return made.is_hidden && made.position == call.verdict.mask_position;
  };
  const auto mask = std::find_if(call.made.begin(), call.made.end(), is_mask);
  if (mask == call.made.end() || !(call.packed_mask || call.needs_verdict)) return;
  const auto packed = std::make_shared<Value>();
  packed->bytes = cpu::MaskLayout{mask->value->bytes, mask->element_bytes}.packed_bytes();
  values_.enter(*packed, call.entry.key, call.entry.outputs);
  call.entry.mask = mask->value->number, call.entry.packed_mask = packed->number;
  if (call.packed_mask) keep_mask(call, mask->value, packed);
}

// Holds the packed mask for the call's replay, and for a recipe that makes the mask alone.
void Tape::keep_mask(RunningCall& call, const ValueRef& mask, const ValueRef& packed) {
  const size_t number = values_.log->calls.size();
  const budget::CallPlan* plan = plan_for(number, call.entry.key);
  if (!plan || !plan->packs_masks || !(call.recipe || is_flagged(plan->is_recomputed, *mask))) return;
  const py::object tensor = ask("new_bytes", packed->bytes), storage = storage_of(tensor);
  call.packed_mask->copy_to(storages_->layout.memory_of(storage));
  const Recipe::Input input{packed, hold({{tensor, storage}, packed}, false), layout_of(tensor)};
  if (call.recipe) {
    call.recipe->inputs.push_back(input);
    call.recipe->mask_bytes = mask->bytes;
    call.recipe->outputs[static_cast<size_t>(mask->place)].value.reset();  // the mask has a recipe of its own
  }

  const auto recipe = std::make_shared<Recipe>();
  recipe->function = unpack_mask_;
  recipe->args = py::make_tuple(make_input_(0), mask->bytes, call.packed_mask->layout.element_bytes,
                                call.packed_mask->value);
  recipe->kwargs = py::dict();
  recipe->inputs.push_back(input);
  recipe->outputs.push_back({mask, false, 0, mask->bytes});
  recipe->key = call.entry.key;
  recipe->order = ++recipes_;
  mask->place = 0;
  if ((plan = plan_for(number, call.entry.key))) give_recipe(mask, recipe, *plan, number);
}

}  // namespace stepkit::torch
