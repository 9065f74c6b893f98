// Turns Python arrays into ArrayViews.
#pragma once

#include <array>
#include <optional>
#include <vector>

#include "core/array.h"
#include "python/bindings.h"
#include "python/dlpack.h"

namespace stepkit::python {

// Reads arrays of one Python type. Its errors, such as "is read-only", lack the array's name, which the
// caller adds. A view is valid while the importer and the array live and the array is unchanged.
class Importer {
 public:
  // `lookup` maps a type to its stepkit._frameworks.Framework.
  static void set_lookup(py::object lookup);
  // The newest table in a "dlpack_exchange_api" capsule that stepkit can use, or null.
  static const dlpack::Exchange* exchange_in(py::handle capsule);

  explicit Importer(PyTypeObject* type);

  // Fills `view` in place: copying one that was just built field by field stalls the processor.
  void read(py::handle array, unsigned access, ArrayView& view);
  bool is_negated(py::handle array) const;

  PyTypeObject* type() const { return type_; }
  const py::object& framework() const { return framework_; }

 private:
  void read_numpy(py::handle array, unsigned access, ArrayView& view);
  const dlpack::Tensor& export_tensor(py::handle array, unsigned access);
  void read_tensor(py::handle array, const dlpack::Tensor& tensor, ArrayView& view) const;
  bool is_inside_storage(py::handle array, const ArrayView& view) const;
  void check_storage(py::handle array) const;
  void check_signs(py::handle array, DType dtype) const;
  [[noreturn]] void explain(py::handle array, py::handle error) const;

  PyTypeObject* type_;
  py::object framework_;
  const dlpack::Exchange* exchange_;
  bool is_numpy_;
  bool writable_;
  bool resizable_;
  std::optional<std::array<size_t, 4>> storage_offsets_;  // see stepkit._frameworks.torch_layout
  py::object is_neg_;  // the type's method, if its arrays can hold a pending negation or conjugation
  py::object last_numpy_dtype_;
  DType last_dtype_ = DType::kNone;
  std::vector<py::object> owners_;
};

}  // namespace stepkit::python
