// The allocator's figures.
#include "memory/allocator.h"

#include <pybind11/stl.h>

#include "python/ledger.h"

namespace stepkit::python {

void bind_allocator(py::module_& module) {
  using memory::Allocator;
  using memory::TensorCounter;
  module.def("allocator_stats", [] {
    const auto [allocated, peak, reserved] = Allocator::instance().stats();
    return std::tuple(allocated, peak, reserved);
  });
  module.def("reset_allocator_peak", [] { Allocator::instance().reset_peak(); });
  module.def("empty_allocator_cache",
             [] { Allocator::if_started() ? Allocator::instance().empty_cache() : void(); });
  module.def(
      "counts_tensor", [](Address data) { return Allocator::instance().counts_tensor(data); }, "data"_a);
  py::class_<TensorCounter, std::shared_ptr<TensorCounter>>(module, "TensorCounter", py::module_local())
      .def(py::init())
      .def("count", [](const TensorCounter& self) {
        const auto [current, ever, peak] = self.count();
        return std::tuple(current, ever, peak);
      });
  py::class_<Ledger>(module, "Ledger", py::module_local())
      .def(py::init())
      .def("enter", &Ledger::enter, "object"_a, "bytes"_a, "account"_a)
      .def("has", &Ledger::has, "object"_a)
      .def("total", py::overload_cast<int64_t>(&Ledger::total, py::const_), "account"_a);
}

}  // namespace stepkit::python
