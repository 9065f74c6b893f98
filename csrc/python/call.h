// One call of a kernel from Python: reading its arguments, checking them, and running on the right streams.
#pragma once

#include <bitset>
#include <deque>
#include <optional>
#include <ostream>
#include <vector>

#include "core/errors.h"
#include "core/overlap.h"
#include "dispatch/dispatch.h"
#include "python/importer.h"

namespace stepkit::python {

// How an error names an argument or one of its entries.
struct Place {
  const char* argument;
  std::optional<size_t> index = std::nullopt;

  friend std::ostream& operator<<(std::ostream& out, const Place& place) {
    out << place.argument;
    return place.index ? out << '[' << *place.index << ']' : out;
  }
};

// One array, or the entries of an iterable. The tuple keeps them alive while the GIL is released.
struct Arrays {
  const char* argument;
  py::tuple entries;

  size_t size() const { return entries.size(); }
  py::handle operator[](size_t i) const { return PyTuple_GET_ITEM(entries.ptr(), static_cast<Py_ssize_t>(i)); }
  Place place(size_t i) const { return {argument, i}; }
};

class Call {
 public:
  explicit Call(const char* name) : name_(name) {}

  template <class Error, class... Parts>
  [[noreturn]] void fail(const Parts&... parts) const {
    throw Error(concat(name_, ": ", parts...));
  }

  Arrays list(py::handle arrays, const char* argument) const;
  // A Python or NumPy number, or anything else with __float__.
  double number(py::handle value, const char* argument) const;
  ArrayView read(py::handle array, const Place& place, unsigned access);
  void require_device(Device found, const Place& place, Device device, const Place& other) const;
  // The targets of `batch` are `targets`, entry for entry.
  TargetIndex check_targets(const Batch& batch, const Arrays& targets) const;

  // The first array that was read, which results take after; None if there was none.
  py::handle first_array() const { return first_array_; }
  // Calls a method of the first array's framework, with that array before the other arguments.
  template <class... Arguments>
  py::object like_first(const char* method, const Arguments&... arguments) const {
    return sources_.front().importer.framework().attr(method)(first_array_, arguments...);
  }
  // The one GPU that has every array read so far, if their frameworks let work on it run ahead of the host.
  std::optional<Device> sole_queued_device() const;

  // Calls work(queues) after what each array's framework has queued, and before what it queues next.
  template <class Work>
  void run(const Batch& batch, Work work) {
    const dispatch::Queues queues = enter_streams();
    std::optional<py::gil_scoped_release> unlocked;
    if (is_slow(batch)) unlocked.emplace();
    work(queues);
    leave_streams(queues);
  }
  void transform(const Batch& batch, const Transform& op);
  // Tells each framework which of its arrays were written.
  void mark_written(const py::tuple& arrays) const;

 private:
  struct Source {
    Importer importer;
    bool written = false;
    std::bitset<kLastDevice + 1> gpus{};
  };

  Source& source_of(py::handle array);
  void note_gpu(Source& source, Device device);
  bool is_slow(const Batch& batch) const;
  dispatch::Queues enter_streams() const;
  void leave_streams(const dispatch::Queues& queues) const;

  const char* name_;
  std::deque<Source> sources_;
  Source* last_source_ = nullptr;
  py::handle first_array_ = Py_None;
  std::vector<cuda::Queue> streams_;  // each framework's, on each GPU, without repeats
  bool uses_cpu_ = false;
  bool must_wait_ = false;  // some framework cannot be told to wait for our work, so the host does
};

}  // namespace stepkit::python
