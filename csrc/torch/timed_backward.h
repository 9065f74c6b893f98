// Follows a backward pass from layer to layer, with hooks on as few of autograd's nodes as that needs.
#pragma once

#include "python/profiler.h"
#include "torch/graph.h"

namespace stepkit::torch {

inline uint64_t next_node() {
  return checked(PyObject_CallNoArgs(api().next_node_number.ptr())).cast<uint64_t>();
}

// The profiler's backward pass, if this thread is working on one.
inline timing::BackwardPassRef running_pass(const Profiler& profiler) {
  const timing::BackwardPassRef pass = profiler.layers.current_pass();
  return pass && api().graph_task_id().cast<int>() >= 0 ? pass : nullptr;
}

// One call of autograd's engine. Reentrant checkpointing nests these within a pass.
class TimedBackward {
 public:
  explicit TimedBackward(const std::shared_ptr<Profiler>& profiler)
      : profiler_(profiler), pass_(running_pass(*profiler)), nested_(pass_ != nullptr) {
    if (!nested_) pass_ = profiler_->layers.begin_backward();
    outer_call_ = pass_->reached;
  }

  // Autograd runs the latest node that is ready, so the nodes of one range (see NodeOwners) run together. A
  // hook is needed only on those that no other node of their range leads to. An accumulator runs as soon as
  // its input is ready, so it counts towards the layer that produced that input.
  void hook(const Graph& graph, bool with_exchange, bool frees_graph) {
    frees_graph_ = frees_graph;
    const timing::NodeOwners& owners = profiler_->layers.node_owners();
    std::vector<size_t> ranges;
    for (const Graph::Node& node : graph.nodes) ranges.push_back(owners.range_of(node.number));
    std::vector<bool> is_entry(ranges.size(), true);
    for (const auto& [from, to] : graph.edges) is_entry[to] = is_entry[to] && ranges[from] != ranges[to];
    // PyTorch's reentrant checkpoint, or a library's copy of it, recomputes and then calls the engine again.
    const auto is_checkpoint = [&, name = api().checkpoint_name.cast<std::string>()](size_t i) {
      return std::strstr(Py_TYPE(graph.nodes[i].object.ptr())->tp_name, name.c_str()) != nullptr;
    };
    // Attaching can run Python code, and that may change `owners`.
    std::vector<std::pair<size_t, timing::ForwardCallRef>> entries;
    for (size_t i = 0; i < ranges.size(); ++i) {
      if (is_entry[i] || is_checkpoint(i)) entries.emplace_back(i, owners.owner_of(ranges[i]));
    }
    for (const auto& [i, owner] : entries) {
      attach(graph.nodes[i].object,
             callable([profiler = profiler_, pass = pass_, call = owner ? owner : outer_call_,
                       recomputes = is_checkpoint(i)](const Arguments&) {
               profiler->layers.reach(*pass, call);
               if (recomputes) profiler->layers.begin_checkpoint(pass, call, next_node());
               return none();
             }));
    }
    if (with_exchange && !nested_ && !graph.nodes.empty())
      attach(graph.nodes.front().object, exchange_hook());
  }

  void end() {
    nested_ ? profiler_->layers.reach(*pass_, outer_call_)
            : profiler_->layers.end_backward(pass_, next_node());
    for (const auto& [hooks, key] : attached_) {
      if (PyObject_DelItem(hooks.ptr(), key.ptr()) != 0) PyErr_Clear();
    }
  }

 private:
  // A tensor's hooks can be put on a node without running any Python, which is much faster. But each leaves
  // an empty dict there, and on a graph that is kept for many passes those would pile up.
  void attach(const py::object& node, const py::object& function) {
    if (!frees_graph_) {
      const py::object handle = node.attr("register_prehook")(function);
      return void(attached_.emplace_back(handle.attr("hooks_dict_ref")(), handle.attr("id")));
    }
    const auto& [hooks, key] = attached_.emplace_back(py::dict(), py::int_(0));
    hooks[key] = function;
    py::setattr(api().hook_carrier, api().tensor_hooks_name, hooks);
    checked(PyObject_CallMethodOneArg(node.ptr(), api().take_hooks_name.ptr(), api().hook_carrier.ptr()));
  }

  // DistributedDataParallel waits for its all-reduce in a callback at the end of the pass. The callback
  // queued here runs before it, and starts timing the exchange.
  py::object exchange_hook() const {
    const py::object last = callable([profiler = profiler_, pass = pass_](const Arguments&) {
      profiler->layers.begin_exchange(*pass);
      return none();
    });
    return callable([last](const Arguments&) { return api().queue_callback(last), none(); });
  }

  std::shared_ptr<Profiler> profiler_;
  timing::BackwardPassRef pass_;
  bool nested_;
  bool frees_graph_ = false;
  timing::ForwardCallRef outer_call_;
  std::vector<std::pair<py::object, py::object>> attached_;  // each hook's dict and key
};

}  // namespace stepkit::torch
