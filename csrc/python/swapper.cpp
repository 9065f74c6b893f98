#include "python/swapper.h"

#include <pybind11/stl.h>

#include "cpu/checksum.h"
#include "cpu/machine.h"
#include "cpu/masks.h"
#include "memory/spill_file.h"
#include "python/gil.h"
#include "python/planning.h"

namespace stepkit::python {

using namespace budget;

void Handle::free() {
  // An exception may be on its way up, and freeing memory can run Python code.
  const py::error_scope pending;
  if (const std::shared_ptr<Swapper> owner = std::move(swapper)) owner->remove(slot.id);
}

Swapper::Swapper(const py::object& backend, Device index, Bytes budget, Bytes prefetch, Bytes host_budget,
                 std::string spill_dir, py::object host_room, py::object explain, bool may_recompute,
                 bool may_swap)
    : device(index),
      allocate_memory(backend.attr("allocate")),
      locate_memory(py::getattr(backend, "locate", py::none())),
      out_of_memory(backend.attr("out_of_memory")),
      ask_stream_(backend.attr("stream")),
      ask_usage_(backend.attr("usage")),
      host_room_(std::move(host_room)),
      explain_(std::move(explain)),
      counter_(backend.attr("counter").cast<std::shared_ptr<memory::TensorCounter>>()),
      spill_dir_(std::move(spill_dir)),
      engine_(std::make_unique<Engine>(*this, device, Limits{budget, prefetch}, host_budget,
                                       Policy{may_recompute, may_swap, device == kCpu})) {}

Swapper::~Swapper() {
  if (is_inherited()) static_cast<void>(engine_.release());
}

Swapper::Exclusive::Exclusive(Swapper& swapper, Mode mode) : swapper_(swapper) {
  if (swapper.is_inherited())
    throw std::runtime_error("swapped memory cannot be used in a forked child; it belongs to the parent");
  if (swapper.is_entered_by_this_thread())
    throw std::runtime_error("swapping was re-entered from a finalizer or a signal handler");
  if (mode == kActive && swapper.engine_->is_passive()) swapper.become_active();
  if (!swapper.mutex_.try_lock()) swapper.while_waiting([&] { swapper.mutex_.lock(); });
  swapper.owner_ = std::this_thread::get_id();
  swapper.remove_queued();
  swapper.stream_.reset(), swapper.usage_.reset();
}

Swapper::Exclusive::~Exclusive() {
  swapper_.remove_queued();
  swapper_.owner_ = {};
  swapper_.mutex_.unlock();
}

bool Swapper::sample(uint64_t details) {
  if (!engine_->is_sampling()) return false;
  if (Exclusive(*this, Exclusive::kStayingPassive)->sample(details)) return true;
  if (engine_->is_passive()) become_active();
  return false;
}

HandleRef Swapper::add_slot(std::unique_ptr<Slot> made) {
  made->id = next_id_++;
  Slot& slot = *(slots_[next_id_ - 1] = std::move(made));
  const auto handle = std::make_shared<Handle>(shared_from_this(), slot);
  slot.handle = handle;
  return handle;
}

std::vector<HandleRef> Swapper::handles() const {
  std::vector<HandleRef> all;
  for (const auto& [id, slot] : slots_) {
    if (HandleRef handle = slot->handle.lock(); handle && handle->swapper) all.push_back(std::move(handle));
  }
  std::sort(all.begin(), all.end(), [](const auto& a, const auto& b) { return a->slot.id < b->slot.id; });
  return all;
}

void Swapper::remove(Id id) {
  if (is_inherited()) return void(slots_.extract(id));
  queued_removals_.push_back(id);
  if (owner_ != std::thread::id() || !mutex_.try_lock()) return;
  owner_ = std::this_thread::get_id();
  remove_queued();
  owner_ = {};
  mutex_.unlock();
}

void Swapper::remove_queued() noexcept {
  while (!queued_removals_.empty()) {
    const Id id = being_removed_ = queued_removals_.back();
    queued_removals_.pop_back();
    try {
      engine_->remove(id);
    } catch (const std::runtime_error&) {
      // CUDA has failed for good, and the next call will say so.
    }
    slots_.extract(id);
    usage_.reset();
  }
}

bool Swapper::is_in_other_stream(Id id) {
  const Buffer* const buffer = engine_->find(id);
  return buffer && buffer->alloc_stream != stream();
}

void Swapper::while_waiting(const std::function<void()>& wait) {
  const GilReleased released;
  wait();
}

std::unique_ptr<Tier> Swapper::open_tier() {
  std::unique_ptr<Tier> tier =
      device == kCpu ? make_spill_tier(spill_dir_, counter_ != nullptr) : make_pinned_tier(device);
  tier_forks_ = timing::count_forks();
  return tier;
}

bool Swapper::allocate(Id id, Bytes bytes, bool optional) try {
  usage_.reset();
  Slot& slot = *slots_.at(id);
  slot.receive(allocate_memory(slot.misalignment + bytes));
  return true;
} catch (const py::error_already_set& error) {
  if (optional && error.matches(out_of_memory)) return false;
  throw;
}

// A buffer that is being removed keeps its memory, since the program may still be using it.
void Swapper::free(Id id) {
  usage_.reset();
  if (id != being_removed_) slots_.at(id)->free();
}

// The per-thread default stream's handle means another stream in each thread. So the legacy stream is used
// instead, which synchronises with all of those.
Stream Swapper::stream() {
  constexpr Stream kPerThread = 2;
  if (!stream_) stream_ = device == kCpu ? 0 : invoke(ask_stream_).cast<Stream>();
  return *stream_ == kPerThread ? 0 : *stream_;
}

std::optional<Usage> Swapper::usage() {
  if (counter_) {
    const auto [current, ever, peak] = counter_->count();
    return Usage{current, ever, peak, kUnlimited};
  }
  if (!usage_ && !ask_usage_.is_none()) {
    const auto [current, ever, peak, capacity] = ask_usage_().cast<std::array<Bytes, 4>>();
    usage_ = {current, ever, peak, capacity};
  }
  return usage_;
}

std::optional<Bytes> Swapper::take_peak() {
  return counter_ ? std::optional(counter_->take_peak()) : std::nullopt;
}

void Swapper::limit_spare(std::optional<Bytes> bytes) {
  if (counter_) counter_->set_limit(bytes);
}

ByKind Swapper::unmanaged_bytes() {
  return {unmanaged.total(kWeights), unmanaged.total(kGradients), unmanaged.total(kOptimizer), 0};
}

std::string Swapper::explain(Bytes needed, bool op_has_ended) {
  return explain_.is_none() ? "" : explain_(needed, op_has_ended).cast<std::string>();
}

Bytes Swapper::host_room() { return host_room_.is_none() ? kUnlimited : host_room_().cast<Bytes>(); }

namespace {

using Exclusive = Swapper::Exclusive;

// One array of a Pool. It is held while Python refers to its memory.
struct ArraySlot : Slot {
  explicit ArraySlot(py::object locator) : locate_memory(std::move(locator)) {}
  void receive(py::object allocated) override { memory = std::move(allocated); }
  void free() override { const py::object last = std::move(memory); }
  std::pair<Address, Bytes> locate() override {
    return locate_memory(memory).cast<std::pair<Address, Bytes>>();
  }
  bool is_held(bool) override { return memory && memory.ref_count() > 1; }

  const py::object locate_memory;
  py::object memory;  // null while it is not resident
};

HandleRef create(Swapper& swapper, Bytes bytes) {
  const Exclusive engine(swapper);
  const HandleRef handle = swapper.add_slot(std::make_unique<ArraySlot>(swapper.locate_memory));
  engine->add(handle->slot.id, bytes, Engine::Origin::kBlank);
  return handle;
}

// Takes handles, each with whether it will be written. Returns their memories.
py::list use_all(Swapper& swapper, const std::vector<std::pair<const Handle*, bool>>& handles) {
  const Exclusive engine(swapper);
  std::vector<Use> uses;
  std::vector<const Slot*> slots;
  for (const auto& [handle, writes] : handles) {
    if (handle->swapper.get() != &swapper) throw std::invalid_argument("an array has been freed");
    uses.push_back({slots.emplace_back(&handle->slot)->id, writes});
  }
  engine->use(uses, OpKind::kUse);
  py::list memories;
  for (const Slot* slot : slots) memories.append(dynamic_cast<const ArraySlot&>(*slot).memory);
  return memories;
}

// How many copies of an array to the host have been started, and how many of those have ended.
std::pair<int64_t, int64_t> count_copies(Swapper& swapper, const Handle& handle) {
  const Exclusive engine(swapper);
  if (!handle.swapper) throw std::invalid_argument("an array has been freed");
  const Buffer& buffer = *engine->find(handle.slot.id);
  return {buffer.copies_out, buffer.copies_out - (buffer.copy_out && !buffer.copy_out->done())};
}

// Comes before a part of an update, which will take `coming` bytes. The last part made `made` bytes of state.
// For `indivisible`, see Engine::note_divisible.
void before_update(Swapper& swapper, Bytes made, Bytes coming, double indivisible) {
  if (swapper.sample(static_cast<uint64_t>(coming))) return;
  const Exclusive engine(swapper);
  engine->note_avoidable(made);
  engine->use({}, OpKind::kUpdate, coming);
  engine->note_divisible(indivisible);
}

void begin_step(Swapper& swapper, bool with_empty_op) {
  const Exclusive engine(swapper);
  engine->begin_step();
  try {
    if (with_empty_op) engine->use({}, OpKind::kSave);
  } catch (...) {
    engine->end_step(Engine::Ending::kFailure);
    throw;
  }
}

// `error` is the type of the exception that ends it, or None. For `request`, see Engine::end_step.
void end_step(Swapper& swapper, const py::object& error, Bytes request) {
  const Exclusive engine(swapper);
  const bool ran_out = PyErr_GivenExceptionMatches(error.ptr(), swapper.out_of_memory.ptr());
  const auto failure = ran_out ? Engine::Ending::kOutOfMemory : Engine::Ending::kFailure;
  if (engine->in_step()) engine->end_step(error.is_none() ? Engine::Ending::kSuccess : failure, request);
}

// Returns the message and the minimum budget of a pending BudgetError. See Engine::take_overrun.
std::optional<std::pair<std::string, Bytes>> take_overrun(Swapper& swapper) {
  if (swapper.is_inherited()) return std::nullopt;
  const std::optional<BudgetError> error = Exclusive(swapper, Exclusive::kStayingPassive)->take_overrun();
  if (!error) return std::nullopt;
  return {{error->what(), error->min_budget}};
}

std::optional<EndedStep> last_step(Swapper& swapper) {
  const Exclusive engine(swapper, Exclusive::kStayingPassive);
  return engine->last_step().recording ? std::optional(engine->last_step()) : std::nullopt;
}

py::tuple trace_of(Swapper& swapper, const EndedStep& step) {
  const Exclusive engine(swapper, Exclusive::kStayingPassive);
  swapper.while_waiting([&] { step.recording->measure(); });
  return trace_fields(step.recording->measure().trace);
}

using TemporaryFields = std::tuple<Temporary::Role, std::string, Address, std::string, Bytes>;

std::vector<TemporaryFields> fields_of(const std::vector<Temporary>& temporaries) {
  std::vector<TemporaryFields> all;
  for (const Temporary& each : temporaries) {
    const Maker maker = each.maker ? *each.maker : Maker{};
    if (each.bytes > 0) all.emplace_back(each.role, maker.name, maker.layer, maker.tensor, each.bytes);
  }
  return all;
}

// The temporaries of the op with the highest peak, and whether that peak was in one of its replays.
std::pair<std::vector<TemporaryFields>, bool> temporaries_at_peak(const EndedStep& step) {
  const Recording::Entry* highest = nullptr;
  const auto peak = [](const Recording::Entry& op) {
    return std::max(op.resident + op.other_bytes, op.replay_peak);
  };
  for (const Recording::Entry& op : step.recording->entries)
    highest = highest && peak(*highest) >= peak(op) ? highest : &op;
  if (!highest) return {};
  return {fields_of(step.recording->temporaries_of(*highest)),
          peak(*highest) > highest->resident + highest->other_bytes};
}

py::dict summary(Swapper& swapper, const EndedStep& step) {
  const Exclusive engine(swapper, Exclusive::kStayingPassive);
  const auto [forecast, link, host_bytes, min_budget_so_far, trace] = engine->summarise(step);
  const Measured& measured = step.recording->measure();
  return py::dict(**report_fields(measured.timeline, *forecast, link), "host_bytes"_a = host_bytes,
                  "forward_ms"_a = measured.forward_ms, "min_budget_so_far"_a = min_budget_so_far,
                  "trace"_a = trace_fields(trace));
}

}  // namespace

void bind_swapper(py::module_& module) {
  py::class_<Swapper, std::shared_ptr<Swapper>> swapper(module, "Swapper", py::module_local());
  py::class_<Handle, HandleRef>(module, "SwapHandle", py::module_local())
      .def("free", &Handle::free)
      .def_property_readonly("freed", [](const Handle& self) { return !self.swapper; });
  py::enum_<Kind>(module, "Kind", py::module_local())
      .value("WEIGHTS", kWeights)
      .value("GRADIENTS", kGradients)
      .value("OPTIMIZER", kOptimizer)
      .value("SAVED", kSaved);
  py::enum_<Temporary::Role>(module, "TemporaryRole", py::module_local())
      .value("RESULT", Temporary::kResult)
      .value("INSIDE", Temporary::kInside)
      .value("GRADIENT", Temporary::kGradient)
      .value("EARLIER", Temporary::kEarlier);
  py::class_<EndedStep>(module, "EndedStep", py::module_local())
      .def("temporaries_at_peak", temporaries_at_peak)
      .def("peaks", [](const EndedStep& self) {
        const auto [peak, unswapped, min_budget] = self.recording->peaks();
        return std::tuple(peak, unswapped, min_budget);
      });
  swapper
      .def(py::init<py::object, Device, Bytes, Bytes, Bytes, std::string, py::object, py::object, bool,
                    bool>(),
           "backend"_a, "device"_a, "budget"_a, "prefetch"_a, "host_budget"_a, "spill_dir"_a, "host_room"_a,
           "explain"_a, "may_recompute"_a = false, "may_swap"_a = true)
      .def(
          "pause", [](Swapper& self, bool before_op) { Exclusive(self)->pause(before_op); }, "before_op"_a)
      .def("resume", [](Swapper& self) { return Exclusive(self)->resume(); })
      .def(
          "make_room",
          [](Swapper& self, Bytes bytes) { return Exclusive(self)->prepare_replay({}, bytes, 0); }, "bytes"_a)
      .def("expects_repeat", [](Swapper& self) { return Exclusive(self)->plans().expects_repeat(); })
      .def("may_recompute", [](Swapper& self) { return Exclusive(self)->plans().may_recompute(); })
      .def("has_tight_step", [](Swapper& self) { return Exclusive(self)->plans().has_tight_step(); })
      .def("begin_call", [](Swapper& self) { Exclusive(self)->begin_call(); })
      .def("call_growth", [](const Swapper& self) { return self.engine().call_growth(); })
      .def_property_readonly("is_following", [](const Swapper& self) { return self.engine().is_following(); })
      .def_property_readonly("is_passive", [](const Swapper& self) { return self.engine().is_passive(); })
      .def("forget_plans", [](Swapper& self) { Exclusive(self)->plans().clear(); })
      .def(
          "assume_link", [](Swapper& self, double speed) { Exclusive(self)->plans().assume_link(speed); },
          "gb_per_s"_a)
      .def_readonly("unmanaged", &Swapper::unmanaged)
      .def("create", create, "bytes"_a)
      .def("use", use_all, "handles"_a)
      .def("count_copies", count_copies, "handle"_a)
      .def("before_update", before_update, "made"_a, "coming"_a, "indivisible"_a = 1.0)
      .def("take_overrun", take_overrun)
      .def_property_readonly("was_refused", [](const Swapper& self) { return self.engine().was_refused(); })
      .def(
          "begin_op", [](Swapper& self, Bytes coming) { Exclusive(self)->use({}, OpKind::kSave, coming); },
          "coming"_a = 0)
      .def(
          "expect_growth",
          [](Swapper& self, Bytes bytes, bool despite_plan) {
            Exclusive(self)->expect_growth(bytes, despite_plan);
          },
          "bytes"_a, "despite_plan"_a = false)
      .def_property_readonly("is_inherited", &Swapper::is_inherited)
      .def_property_readonly("has_plan", [](const Swapper& self) { return self.engine().has_plan(); })
      .def_property_readonly("has_any_plan", [](const Swapper& self) { return self.engine().has_any_plan(); })
      .def("unmovable_bytes", [](Swapper& self) { return Exclusive(self)->unmovable_bytes(); })
      .def(
          "tolerate",
          [](Swapper& self, Bytes most) { Exclusive(self, Exclusive::kStayingPassive)->tolerate(most); },
          "most"_a)
      .def(
          "excuse_overrun",
          [](Swapper& self, Bytes most) {
            return self.is_inherited() ? 0 : Exclusive(self)->excuse_overrun(most);
          },
          "most_needed"_a)
      .def("begin_step", begin_step, "with_empty_op"_a)
      .def("end_step", end_step, "error"_a, "request"_a)
      .def_property_readonly("in_step", [](const Swapper& self) { return self.engine().in_step(); })
      .def("resident_bytes", [](const Swapper& self) { return self.engine().resident_bytes(); })
      .def("latest_temporaries",
           [](const Swapper& self) { return fields_of(self.engine().latest_temporaries()); })
      .def("state_bytes",
           [](const Swapper& self) { return self.engine().state_bytes() + self.unmanaged.total(); })
      .def("last_step", last_step)
      .def("trace", trace_of, "step"_a)
      .def("summary", summary, "step"_a)
      .def("close", [](Swapper& self) { return self.is_inherited() ? 0 : Exclusive(self)->close(); });
  module.def(
      "check_spill_dir", [](const std::string& directory) { memory::SpillFile{directory}; }, "directory"_a);
  module.def(
      "checksum",
      [](Address data, Bytes bytes, bool quick) {
        return quick ? cpu::checksum_of(data, bytes, cpu::loops().quick_checksum)
                     : cpu::checksum_of(data, bytes);
      },
      "data"_a, "bytes"_a, "quick"_a = false);
  module.def(
      "unpack_mask",
      [](Address packed, Bytes bytes, int element_bytes, uint64_t value, Address mask) {
        cpu::unpack_mask(packed, {bytes, element_bytes}, value, mask);
      },
      "packed"_a, "bytes"_a, "element_bytes"_a, "value"_a, "mask"_a);
  module.def("count_checksums", checksum::count_pieces, "bytes"_a);
  module.def(
      "take_checksums",
      [](Address data, Bytes bytes, Address checksums, Device device, Stream stream) {
        cuda::take_checksums(data, bytes, checksums, {device, stream});
      },
      "data"_a, "bytes"_a, "checksums"_a, "device"_a, "stream"_a);
  module.def("is_in_memory", memory::is_in_memory, "directory"_a);
}

}  // namespace stepkit::python
