// Tells whether any other Python thread could be writing to memory.
//
// A native call can write without the GIL even while its thread sleeps, as `readinto` does. So a thread
// counts as idle only if it is in one of the standard library's functions that wait for work.
#pragma once

#include <pybind11/pybind11.h>

#include <set>
#include <string>

namespace stepkit::python {

// No Python code runs here. So the answer holds for as long as the caller keeps the GIL.
inline bool other_threads_only_wait() {
  namespace py = pybind11;
  static const std::set<std::string> waits{"threading.wait",
                                           "threading.join",
                                           "threading._wait_for_tstate_lock",
                                           "selectors.select",
                                           "concurrent.futures.thread._worker",
                                           "multiprocessing.connection._recv",
                                           "multiprocessing.pool._handle_tasks"};
  const py::dict frames = py::handle(PySys_GetObject("_current_frames"))();
  for (const auto& [thread, frame] : frames) {
    if (thread.cast<unsigned long>() == PyThread_get_thread_ident()) continue;
    const std::string module = py::str(frame.attr("f_globals").attr("get")("__name__"));
    if (!waits.count(module + "." + frame.attr("f_code").attr("co_name").cast<std::string>())) return false;
  }
  return true;
}

}  // namespace stepkit::python
