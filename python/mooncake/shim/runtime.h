// What every call into Go needs: errors, the GIL, Ctrl-C, fork and exit.
#pragma once

#include <c10/util/Exception.h>
#include <pthread.h>
#include <torch/csrc/utils/pybind.h>
#include <unistd.h>

#include <atomic>
#include <exception>
#include <string>
#include <utility>

#include "mooncake.h"

namespace mooncake {

namespace py = pybind11;

inline std::atomic<bool> forked = false;
inline std::atomic<bool> exiting = false;
// Python runs signal handlers on this thread only.
inline pthread_t main_thread;

inline thread_local bool in_signal_handler = false;
inline thread_local bool on_completer = false;
// What a callback from Go threw. It is raised once Go has returned.
inline thread_local std::exception_ptr callback_error;

inline bool OnMainThread() { return pthread_equal(pthread_self(), main_thread); }

inline bool Interrupted() {
  if (!callback_error && OnMainThread() && !exiting) {
    py::gil_scoped_acquire gil;
    const bool nested = std::exchange(in_signal_handler, true);
    if (PyErr_CheckSignals() != 0) {
      callback_error = std::make_exception_ptr(py::error_already_set());
    }
    in_signal_handler = nested;
  }
  return callback_error != nullptr;
}

// Lets go of the GIL if this thread holds it. A thread in Go may need the GIL to check for signals,
// and so may one that copies a tensor: never wait for either while holding it.
class WithoutGil {
 public:
  WithoutGil() : state_(Py_IsInitialized() && PyGILState_Check() ? PyEval_SaveThread() : nullptr) {}
  WithoutGil(const WithoutGil&) = delete;
  ~WithoutGil() {
    if (state_) PyEval_RestoreThread(state_);
  }

 private:
  PyThreadState* state_;
};

// Begins each call that reaches Go.
class Entry : WithoutGil {
 public:
  Entry() {
    TORCH_CHECK_WITH(DistBackendError, !forked,
                     "mooncake: this process was forked from one that had already used mooncake, "
                     "which does not survive fork. Fork before the first group is made, or use "
                     "the spawn or forkserver start method");
  }
};

// Begins each call that may wait for a group, whose turn the interrupted call may be holding.
class WaitingEntry : Entry {
 public:
  WaitingEntry() {
    TORCH_CHECK_WITH(DistBackendError, !in_signal_handler,
                     "mooncake: a signal handler that interrupts a call cannot make another");
  }
};

// Takes over the status, and returns null if it is no error.
inline std::exception_ptr ErrorOf(mooncake_status status) {
  if (status.code == MOONCAKE_OK) return nullptr;
  std::string message = status.message;
  free(status.message);
  const c10::SourceLocation here{__func__, __FILE__, __LINE__};
  if (status.code == MOONCAKE_BAD_ARGUMENT) {
    return std::make_exception_ptr(c10::ValueError(here, message));
  }
  if (status.code == MOONCAKE_TIMED_OUT) {
    message += ". If that is only slow, give a longer timeout to init_process_group or new_group";
  }
  return std::make_exception_ptr(c10::DistBackendError(here, message));
}

inline void Raise(const std::exception_ptr& error) {
  if (callback_error) std::rethrow_exception(std::exchange(callback_error, nullptr));
  if (!error) return;
  // A daemon thread whose call the exit has ended stops here. If it went back for the GIL, Python
  // would unwind it through destructors, which aborts the process.
  if (exiting && !OnMainThread() && !on_completer) {
    WithoutGil released;
    while (true) pause();
  }
  std::rethrow_exception(error);
}

inline void Check(mooncake_status status) { Raise(ErrorOf(status)); }

// Owns a Go object.
class Handle {
 public:
  explicit Handle(mooncake_handle value = 0) : value_(value) {}
  Handle(const Handle&) = delete;
  ~Handle() {
    if (value_ && !forked) mooncake_release(value_);
  }
  operator mooncake_handle() const { return value_; }
  mooncake_handle* target() { return &value_; }

 private:
  mooncake_handle value_;
};

}  // namespace mooncake
