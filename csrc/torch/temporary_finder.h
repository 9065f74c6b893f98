// Finds out which call or backward node made the memory that the engine cannot move.
//
// It works only in a step that has no plan of its own. Later steps of that kind take over what it found.
#pragma once

#include "torch/call_arguments.h"

namespace stepkit::torch {

class TemporaryFinder {
 public:
  // `parts` is a stepkit.torch._budget.modules.StepParts.
  TemporaryFinder(std::shared_ptr<Storages> storages, const py::object& parts);
  TemporaryFinder(const TemporaryFinder&) = delete;
  ~TemporaryFinder() { swapper_->find_temporaries = nullptr; }

  void begin_step();
  bool is_on() const;

  // Runs a PyTorch call, and notes its results.
  PyObject* around_call(py::handle function, py::handle args, const std::function<PyObject*()>& call);
  void note_module_output(py::handle module, py::handle output);
  // A layer or phase of the step begins.
  void enter(const char* phase, Address layer);
  // Autograd is running this node now.
  void enter_node(py::handle node, Address layer);
  // Autograd has saved a tensor. `note_input` is for one whose memory was not counted until now, and
  // `note_saved` for any other, which stops counting as a temporary.
  void note_input(py::handle tensor, py::handle storage);
  void note_saved(py::handle tensor, py::handle storage);

 private:
  using MakerRef = std::shared_ptr<const budget::Maker>;
  struct Call {
    py::handle function, args;
  };

  MakerRef make(std::string name, py::handle tensor) const;
  MakerRef running_maker() const;
  MakerRef note_results(const std::string& name, py::handle results, py::handle args);
  void measure(const MakerRef& finished = nullptr);
  budget::Temporaries close_op(Bytes at_start, Bytes at_peak);

  const std::shared_ptr<Storages> storages_;
  const std::shared_ptr<Swapper> swapper_;  // `storages_` does not keep it alive
  const py::object describe_tensor_, describe_node_;
  const std::unique_ptr<memory::TensorCounter> counter_;  // null on a GPU, where only results can be seen
  Ledger results_;                                        // by storage; the account is a key of `makers_`
  std::unordered_map<int64_t, MakerRef> makers_;
  int64_t accounts_ = 0;

  // What is running.
  std::string phase_;
  Address layer_ = 0;
  std::optional<Call> call_;
  py::object node_;
  MakerRef saver_;  // the phase, with a tensor that it has saved outside any call that can be seen

  // Measurements of the current op.
  Bytes highest_ = -1, results_at_start_ = 0;
  std::vector<budget::Temporary> results_at_peak_;
  MakerRef maker_at_peak_;
  bool is_peak_in_backward_ = false;
  std::optional<Bytes> earlier_bytes_;
};

}  // namespace stepkit::torch
