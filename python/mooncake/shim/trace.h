// A call's range in PyTorch's profiler, named as in "mooncake-cpu:all_reduce".
#pragma once

#include <ATen/ThreadLocalState.h>
#include <ATen/record_function.h>

#include <functional>
#include <memory>
#include <string>

namespace mooncake {

class Trace {
 public:
  Trace(const std::string& backend, const char* call, at::TensorList inputs) {
    auto callbacks = at::getStepCallbacksUnlessEmpty(at::RecordScope::USER_SCOPE);
    if (!callbacks) return;
    auto range = std::make_shared<at::RecordFunction>(std::move(*callbacks));
    // It may end on another thread.
    range->_setAsync();
    const std::vector<c10::IValue> values(inputs.begin(), inputs.end());
    range->before(backend + ":" + call,
                  c10::ArrayRef<const c10::IValue>(values.data(), values.size()));
    end_ = at::wrapPropagateTLSState([range] { range->end(); });
  }
  Trace(Trace&& other) : end_(std::exchange(other.end_, nullptr)) {}
  ~Trace() { End(); }

  void End() {
    if (end_) std::exchange(end_, nullptr)();
  }

 private:
  std::function<void()> end_;
};

}  // namespace mooncake
