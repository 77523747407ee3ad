// How Python's threads wait for the core.
#pragma once

#include <pybind11/pybind11.h>

#include <chrono>

namespace bps {

// Sleeps without the GIL, in slices, so that Ctrl-C and other signal handlers get their turn.
template <typename Wait>
void wait_interruptibly(Wait wait) {
  for (;;) {
    // Not in a destructor: taking the GIL back ends a daemon thread when Python is exiting.
    PyThreadState* state = PyEval_SaveThread();
    bool done = false;
    std::exception_ptr error;
    try {
      done = wait(std::chrono::milliseconds(100));
    } catch (const std::exception&) {
      error = std::current_exception();
    }
    PyEval_RestoreThread(state);
    if (error) std::rethrow_exception(error);
    if (done) return;
    if (PyErr_CheckSignals() != 0) throw pybind11::error_already_set();
  }
}

}  // namespace bps
