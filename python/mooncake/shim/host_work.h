// Work on host memory.
#pragma once

#include <memory>
#include <mutex>

#include "batch.h"
#include "combined_work.h"
#include "completer.h"
#include "trace.h"

namespace mooncake {

using Future = c10::ivalue::Future;

inline c10::intrusive_ptr<Future> NewFuture(std::vector<c10::Device> devices = {}) {
  return c10::make_intrusive<Future>(c10::ListType::ofTensors(), std::move(devices));
}

inline void Complete(Future& future, const Batch& batch, const std::exception_ptr& error) {
  if (error) {
    future.setError(error);
  } else {
    future.markCompleted(batch.results());
  }
}

inline int SourceOf(mooncake_handle work) {
  Entry entry;
  const int64_t source = mooncake_work_source(work);
  TORCH_CHECK(source != MOONCAKE_ANY_SOURCE, "mooncake: only a finished receive has a source rank");
  return source;
}

// A call that Go may still be running. It outlives a Work that is dropped early.
class HostCall : public StartedCall, public std::enable_shared_from_this<HostCall> {
 public:
  template <typename Launch>
  HostCall(Batch batch, Place place, Trace trace, const Launch& launch)
      : batch_(std::move(batch)),
        place_(std::move(place)),
        trace_(std::move(trace)),
        work_(launch(batch_)) {}

  // This leaves the future alone, whose callbacks must not run in the middle of another call.
  void Deliver() override {
    bool finished;
    const auto error = ErrorOf(mooncake_work_wait(work_, MOONCAKE_GROUP_TIMEOUT, &finished));
    if (finished) WriteOutputs(error);
  }

  bool Test() {
    if (settled_) return true;
    bool finished;
    const std::exception_ptr error = ErrorOf(mooncake_work_test(work_, &finished));
    if (finished) Settle(error);
    return finished;
  }

  std::exception_ptr Wait(int64_t timeout_ms) {
    if (settled_) return error_;
    bool finished;
    const std::exception_ptr error = ErrorOf(mooncake_work_wait(work_, timeout_ms, &finished));
    if (!finished) return error;
    // A future's callback may make calls of its own, which must not raise this one's Ctrl-C.
    const std::exception_ptr interrupt = std::exchange(callback_error, nullptr);
    Settle(error);
    return interrupt ? interrupt : error_;
  }

  void SettleInBackground() {
    if (Test() || watched_.exchange(true)) return;
    Completer::Get().After(work_, [self = shared_from_this()] { self->Test(); });
  }

  c10::intrusive_ptr<Future> GetFuture() {
    std::lock_guard lock(mutex_);
    if (!future_) {
      future_ = NewFuture();
      if (settled_) Complete(*future_, batch_, error_);
    }
    return future_;
  }

  bool settled() const { return settled_; }
  std::exception_ptr error() const { return settled_ ? error_ : nullptr; }
  const Batch& batch() const { return batch_; }
  mooncake_handle work() const { return work_; }

 private:
  void WriteOutputs(const std::exception_ptr& error) {
    std::lock_guard lock(mutex_);
    if (std::exchange(written_, true)) return;
    error_ = error;
    try {
      batch_.CopyBack(!error);
    } catch (const c10::Error&) {
      error_ = std::current_exception();
    }
    place_.Leave();
  }

  void Settle(const std::exception_ptr& error) {
    place_.DeliverEarlierCopies();
    WriteOutputs(error);
    std::unique_lock lock(mutex_);
    if (settled_) return;
    batch_.Release();
    trace_.End();
    settled_ = true;
    const c10::intrusive_ptr<Future> future = future_;
    lock.unlock();
    if (future) Complete(*future, batch_, error_);
  }

  Batch batch_;
  const Place place_;
  Trace trace_;
  Handle work_;
  std::atomic<bool> watched_ = false;

  std::mutex mutex_;
  bool written_ = false;
  std::atomic<bool> settled_ = false;
  std::exception_ptr error_;
  c10::intrusive_ptr<Future> future_;
};

class HostWork : public OwnWork {
 public:
  HostWork(int rank, c10d::OpType type, std::shared_ptr<HostCall> call)
      : OwnWork(rank, type), call_(std::move(call)) {}

  ~HostWork() override {
    if (forked || call_->settled()) return;
    WithoutGil released;
    call_->SettleInBackground();
  }

  bool wait(std::chrono::milliseconds timeout) override {
    WaitingEntry entry;
    Raise(call_->Wait(timeout == kNoTimeout ? MOONCAKE_GROUP_TIMEOUT : timeout.count()));
    Work::synchronize();
    return true;
  }

  bool isCompleted() override {
    Entry entry;
    return call_->Test();
  }

  c10::intrusive_ptr<Future> getFuture() override {
    Entry entry;
    // A callback may wait for this future, on the very thread that would have completed it.
    if (on_completer && !c10d::isP2POp(opType_)) call_->Wait(MOONCAKE_GROUP_TIMEOUT);
    call_->SettleInBackground();
    return call_->GetFuture();
  }

  std::vector<at::Tensor> result() override {
    TORCH_CHECK(isCompleted(), "mooncake: the work has not finished: call wait() before result()");
    Raise(call_->error());
    return call_->batch().results();
  }

  bool isSuccess() const override { return !call_->error(); }
  std::exception_ptr exception() const override { return call_->error(); }
  int sourceRank() const override { return SourceOf(call_->work()); }
  std::vector<mooncake_handle> handles() const override { return {call_->work()}; }

 private:
  const std::shared_ptr<HostCall> call_;
};

}  // namespace mooncake
