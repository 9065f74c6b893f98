#include "torch/temporary_finder.h"

#include <pybind11/stl.h>

namespace stepkit::torch {
namespace {

using budget::Temporary;

// Smaller results are not worth the time, and count as part of the call that is running at the peak.
constexpr Bytes kSmallestResult = 16 << 10;

std::string name_of(py::handle function) {
  return py::str(py::getattr(function, "__name__", py::str("a call")));
}

}  // namespace

TemporaryFinder::TemporaryFinder(std::shared_ptr<Storages> storages, const py::object& parts)
    : storages_(std::move(storages)),
      swapper_(storages_->swapper.shared_from_this()),
      describe_tensor_(parts.attr("describe_tensor")),
      describe_node_(parts.attr("describe_node")),
      counter_(storages_->counts_cpu ? std::make_unique<memory::TensorCounter>() : nullptr) {
  swapper_->find_temporaries = [this](Bytes start, Bytes peak) { return close_op(start, peak); };
}

void TemporaryFinder::begin_step() {
  for (auto at = makers_.begin(); at != makers_.end();)
    at = results_.total(at->first) ? std::next(at) : makers_.erase(at);
  highest_ = -1, results_at_start_ = results_.total();
  earlier_bytes_.reset();
  if (counter_) counter_->take_peak();
  phase_ = "the start of the step", layer_ = 0, node_ = py::object();
}

bool TemporaryFinder::is_on() const { return swapper_->engine().in_step() && !swapper_->engine().has_plan(); }

TemporaryFinder::MakerRef TemporaryFinder::make(std::string name, py::handle tensor) const {
  const OutsideCompiler untraced;
  const OutsideModes unrecorded;
  return std::make_shared<budget::Maker>(
      budget::Maker{std::move(name), layer_, tensor ? describe_tensor_(tensor).cast<std::string>() : ""});
}

TemporaryFinder::MakerRef TemporaryFinder::running_maker() const {
  if (call_) {
    PyObject* const first =
        PyTuple_GET_SIZE(call_->args.ptr()) ? PyTuple_GET_ITEM(call_->args.ptr(), 0) : Py_None;
    return make(name_of(call_->function), is_plain_tensor(first) ? first : nullptr);
  }
  if (!node_) return saver_ ? saver_ : make(phase_, {});
  const OutsideCompiler untraced;
  auto [name, tensor] = describe_node_(node_).cast<std::pair<std::string, std::string>>();
  return std::make_shared<budget::Maker>(budget::Maker{std::move(name), layer_, std::move(tensor)});
}

// Returns the maker of the last result that is large and new, or null.
TemporaryFinder::MakerRef TemporaryFinder::note_results(const std::string& name, py::handle results,
                                                        py::handle args) {
  const OutsideModes unrecorded;
  MakerRef maker;
  for_each_leaf(results.ptr(), [&](PyObject* result) {
    const py::object storage = has_type(result, api().tensor_type) ? storage_of(result) : py::object();
    if (!storage || results_.has(storage) || storages_->find(storage)) return;
    const StorageMemory& memory = storages_->layout.memory_of(storage);
    if (memory.bytes < kSmallestResult || !storages_->can_be_freed(memory)) return;
    bool is_new = !swapper_->unmanaged.has(storage);
    for_each_leaf(args.ptr(), [&](PyObject* given) {
      is_new = is_new && !(is_plain_tensor(given) && storage_of(given).is(storage));
    });
    if (!is_new) return;
    makers_[++accounts_] = maker = make(name, result);
    results_.enter(storage, memory.bytes, accounts_);
  });
  return maker;
}

// Reads the memory level since the last call. At a new peak of the op, notes the live results and the maker.
void TemporaryFinder::measure(const MakerRef& finished) {
  const Bytes level =
      counter_ ? counter_->take_peak() - swapper_->engine().resident_bytes() : results_.total();
  if (level <= highest_ + highest_ / 64 && highest_ >= 0) return;
  highest_ = std::max<Bytes>(level, 0);
  results_at_peak_.clear();
  for (const auto& [account, bytes] : results_.totals())
    results_at_peak_.push_back({Temporary::kResult, makers_.at(account), bytes});
  maker_at_peak_ = finished ? finished : running_maker();
  is_peak_in_backward_ = static_cast<bool>(node_);
}

PyObject* TemporaryFinder::around_call(py::handle function, py::handle args,
                                       const std::function<PyObject*()>& call) {
  if (!is_on() || call_) return call();
  measure();
  call_ = {function, args};
  const std::shared_ptr<void> end(nullptr, [this](void*) { call_.reset(); });
  py::object result = stolen(call());
  if (!result) return nullptr;
  const bool has_tensors = is_plain_tensor(result) || is_sequence(result.ptr());
  const std::string place = node_ && has_tensors ? " in " + name_of(py::type::handle_of(node_)) : "";
  measure(has_tensors ? note_results(name_of(function) + place, result, args) : nullptr);
  return result.release().ptr();
}

void TemporaryFinder::note_module_output(py::handle module, py::handle output) {
  if (!is_on()) return;
  const py::object results = PyDict_Check(output.ptr()) ? checked(PyDict_Values(output.ptr()))
                                                        : py::reinterpret_borrow<py::object>(output);
  measure(note_results(name_of(py::type::handle_of(module)), results, Py_None));
}

void TemporaryFinder::note_input(py::handle tensor, py::handle storage) {
  if (!is_on() || results_.has(storage) || swapper_->unmanaged.has(storage)) return;
  const Bytes bytes = storages_->layout.memory_of(storage).bytes;
  if (bytes < kSmallestResult) return;
  makers_[++accounts_] = make("", tensor);
  results_.enter(storage, bytes, accounts_);
}

void TemporaryFinder::note_saved(py::handle tensor, py::handle storage) {
  results_.remove(storage);
  if (!call_ && is_on() && storages_->layout.memory_of(storage).bytes >= kSmallestResult)
    saver_ = make(phase_, tensor);
}

void TemporaryFinder::enter(const char* phase, Address layer) {
  if (is_on()) measure();
  layer_ = layer, saver_ = nullptr;
  // `backward` is itself a call, but what runs inside it has better names.
  if (phase) phase_ = phase, node_ = py::object(), call_.reset();
}

void TemporaryFinder::enter_node(py::handle node, Address layer) {
  if (node.is(node_)) layer_ = layer;
  if (node.is(node_) || node.is_none() || !is_on()) return;
  measure();
  node_ = py::reinterpret_borrow<py::object>(node), layer_ = layer;
}

// Attributes the op's bytes that are in no buffer and of no known kind, given at its start and at its peak.
budget::Temporaries TemporaryFinder::close_op(Bytes at_start, Bytes at_peak) {
  measure();
  const Bytes unseen_at_start = std::max<Bytes>(at_start - results_at_start_, 0);
  earlier_bytes_ = std::min(earlier_bytes_.value_or(unseen_at_start), unseen_at_start);
  std::vector<Temporary> found = std::move(results_at_peak_);
  found.push_back({Temporary::kEarlier, nullptr, *earlier_bytes_});
  if (is_peak_in_backward_)
    found.push_back({Temporary::kGradient, maker_at_peak_, unseen_at_start - *earlier_bytes_});
  found.push_back({Temporary::kInside, maker_at_peak_, at_peak});
  for (Temporary& each : found) at_peak -= each.bytes = std::clamp<Bytes>(at_peak, 0, each.bytes);
  highest_ = -1, results_at_start_ = results_.total(), results_at_peak_ = {};
  return std::make_shared<const std::vector<Temporary>>(std::move(found));
}

}  // namespace stepkit::torch
