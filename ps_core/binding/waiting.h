// How Python's threads wait for the core.
#pragma once

#include <pybind11/pybind11.h>

#include <chrono>

namespace bps {

// Calls `wait(timeout)` without the GIL until it returns true. Each timeout is short, so that
// Ctrl-C and other signal handlers can run in between.
template <typename Wait>
void wait_interruptibly(Wait wait) {
  for (;;) {
    // No RAII guard is used here. When Python is exiting, taking the GIL back ends a daemon thread
    // by unwinding its stack, which inside a destructor would abort the process.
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

// Calls `work` once, without the GIL.
template <typename Work>
void without_gil(Work work) {
  wait_interruptibly([&](std::chrono::milliseconds /*slice*/) {
    work();
    return true;
  });
}

}  // namespace bps
