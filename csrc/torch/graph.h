// Reads the autograd graph below some outputs.
#pragma once

#include "torch/events.h"

namespace stepkit::torch {

struct Graph {
  struct Node {
    py::object object;  // kept alive, since its address identifies the node
    uint64_t number;    // autograd counts the nodes that each thread makes
  };
  std::vector<Node> nodes;
  std::vector<py::object> accumulators;  // the nodes that add to a leaf's gradient, once for each edge to one
  std::vector<std::pair<size_t, size_t>> edges;  // between `nodes`, in the direction that gradients flow

  // An output is a tensor or a GradientEdge. With `seen`, the walk stops at the nodes whose numbers are in
  // that set, and adds the others' numbers to it.
  explicit Graph(py::handle outputs, py::set* seen = nullptr) : seen_(seen) {
    for (const py::handle output : outputs)
      visit(py::getattr(output, py::isinstance(output, api().tensor_type) ? "grad_fn" : "node", py::none()));
    const py::str next_functions("next_functions");
    for (size_t place = 0; place < nodes.size(); ++place) {
      const py::tuple next = nodes[place].object.attr(next_functions);
      for (const py::handle edge : next) {
        if (const auto target = visit(PyTuple_GET_ITEM(edge.ptr(), 0))) edges.emplace_back(place, *target);
      }
    }
  }

 private:
  // Returns the node's place in `nodes`.
  std::optional<size_t> visit(py::handle node) {
    constexpr uint64_t kAccumulatorNumber = UINT64_MAX;
    if (node.is_none()) return std::nullopt;
    if (Py_TYPE(node.ptr()) != accumulator_type_) {
      if (const auto found = places_.find(node.ptr()); found != places_.end()) return found->second;
      const auto number =
          checked(PyObject_CallMethodNoArgs(node.ptr(), api().node_number_name.ptr())).cast<uint64_t>();
      if (number != kAccumulatorNumber) {
        if (seen_ && seen_->contains(number)) return std::nullopt;
        if (seen_) seen_->add(number);
        nodes.push_back({py::reinterpret_borrow<py::object>(node), number});
        return places_[node.ptr()] = nodes.size() - 1;
      }
    }
    accumulator_type_ = Py_TYPE(node.ptr());
    accumulators.push_back(py::reinterpret_borrow<py::object>(node));
    return std::nullopt;
  }

  py::set* const seen_;
  std::unordered_map<PyObject*, size_t> places_;
  PyTypeObject* accumulator_type_ = nullptr;
};

}  // namespace stepkit::torch
