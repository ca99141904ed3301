// Work on a GPU. It runs on a stream of Go's, and holds its tensors until one of PyTorch's follows
// it.
#pragma once

#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>

#include "host_work.h"

namespace mooncake {

class DeviceWork : public c10d::Work {
 public:
  template <typename Launch>
  DeviceWork(int rank, c10d::OpType type, Batch batch, const Launch& launch)
      : Work(rank, type), batch_(std::move(batch)), work_(launch(batch_)) {}

  ~DeviceWork() override {
    if (joined_ || !work_ || !batch_.stream() || forked || exiting) return;
    WithoutGil released;
    try {
      Join(SpareStream());
    } catch (const c10::Error& error) {
      TORCH_WARN("mooncake: dropping unfinished work failed: ", error.msg());
    }
  }

  bool wait(std::chrono::milliseconds timeout) override {
    WaitingEntry entry;
    if (timeout != kNoTimeout || !batch_.stream()) {
      bool finished;
      const auto error = ErrorOf(mooncake_work_wait(work_, timeout.count(), &finished));
      if (!finished || !batch_.stream()) Raise(error);
    }
    Raise(Join(CurrentStream()));
    Work::synchronize();
    return true;
  }

  void synchronize() override { wait(kNoTimeout); }
  void blockCurrentStream() override { wait(kNoTimeout); }

  bool isCompleted() override {
    Entry entry;
    bool finished;
    ErrorOf(mooncake_work_test(work_, &finished));
    if (finished && !joined_ && batch_.stream()) Join(CurrentStream());
    return finished;
  }

  // As with NCCL the future is complete at once, and carries an event that follows the work.
  c10::intrusive_ptr<Future> getFuture() override {
    WaitingEntry entry;
    if (!batch_.stream()) Raise(exception());
    std::call_once(future_made_, [this] {
      const c10::Stream spare = SpareStream();
      // This brings the spare stream into a capture, if there is one.
      c10::Event fork(at::kCUDA);
      fork.record(CurrentStream());
      fork.block(spare);
      const std::exception_ptr error = Join(spare);
      Raise(nullptr);
      c10::StreamGuard guard(spare);
      future_ = NewFuture({spare.device()});
      Complete(*future_, batch_, error);
    });
    return future_;
  }

  std::exception_ptr exception() const override {
    Entry entry;
    bool finished;
    return ErrorOf(mooncake_work_test(work_, &finished));
  }

  bool isSuccess() const override { return !exception(); }
  std::vector<at::Tensor> result() override { return batch_.results(); }
  int sourceRank() const override { return SourceOf(work_); }

 private:
  c10::Stream CurrentStream() const { return Cuda().getStream(batch_.stream()->device()); }

  // Programs rarely compute on the pool of highest priority, so waiting there holds nothing up.
  c10::Stream SpareStream() const {
    return Cuda().getStreamFromGlobalPool(batch_.stream()->device(), /*isHighPriority=*/true);
  }

  // Makes the stream follow the work. The first stream to do so also gets the copies back.
  std::exception_ptr Join(const c10::Stream& stream) {
    const std::exception_ptr error = ErrorOf(mooncake_work_join(work_, StreamOf(stream)));
    if (callback_error) return error;
    std::lock_guard lock(mutex_);
    if (joined_) {
      copied_.block(stream);
      return error;
    }
    if (batch_.has_copies()) {
      c10::StreamGuard guard(stream);
      batch_.CopyBack();
      copied_.record(stream);
    }
    if (stream != *batch_.stream()) batch_.RecordOn(stream);
    batch_.Release();
    joined_ = true;
    return error;
  }

  Batch batch_;
  Handle work_;
  std::atomic<bool> joined_ = false;
  c10::Event copied_{at::kCUDA};
  std::once_flag future_made_;
  c10::intrusive_ptr<Future> future_;
};

}  // namespace mooncake
