// Work on a GPU. It runs on a stream of Go's, and holds its tensors until one of PyTorch's follows
// it.
#pragma once

#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>

#include "host_work.h"

namespace mooncake {

class DeviceCall : public StartedCall {
 public:
  template <typename Launch>
  DeviceCall(Batch batch, Place place, const Launch& launch)
      : batch_(std::move(batch)),
        place_(std::move(place)),
        copies_in_order_(place_.order && std::ranges::any_of(batch_.outputs(), &Span::copied)),
        work_(std::make_shared<Handle>(launch(batch_))) {}

  void Deliver() override {
    if (batch_.stream()) Join(CurrentStream(), mooncake_work_follow);
    if (!callback_error) place_.Leave();
  }

  // Makes the current stream follow the work.
  std::exception_ptr Finish() {
    place_.DeliverEarlierCopies();
    const std::exception_ptr error = Join(CurrentStream(), mooncake_work_join);
    if (!callback_error) place_.Leave();
    return error;
  }

  // Makes a spare stream follow the work. Copies stay on the current one, where later calls look.
  std::exception_ptr FinishAside(const c10::Stream& spare) {
    place_.DeliverEarlierCopies();
    if (copies_in_order_) Deliver();
    // This brings the spare stream into a capture, if there is one.
    c10::Event fork(at::kCUDA);
    fork.record(CurrentStream());
    fork.block(spare);
    return Join(spare, mooncake_work_join);
  }

  // For work that nobody can wait for any more.
  void Drop() {
    if (!*work_ || !batch_.stream()) return place_.Leave();
    if (!joined_) Join(copies_in_order_ ? *batch_.stream() : SpareStream(), mooncake_work_follow);
    if (copies_in_order_) return place_.Leave();
    if (place_.order) place_.order->Drop(place_.number, work_);
  }

  // Programs rarely compute on the pool of highest priority, so waiting there holds nothing up.
  c10::Stream SpareStream() const {
    return Cuda().getStreamFromGlobalPool(batch_.stream()->device(), /*isHighPriority=*/true);
  }

  bool joined() const { return joined_; }
  const Batch& batch() const { return batch_; }
  mooncake_handle work() const { return *work_; }

 private:
  c10::Stream CurrentStream() const { return Cuda().getStream(batch_.stream()->device()); }

  // Makes the stream follow the work. The first stream to do so also gets the copies back.
  std::exception_ptr Join(const c10::Stream& stream, decltype(mooncake_work_join) join) {
    const std::exception_ptr error = ErrorOf(join(*work_, StreamOf(stream)));
    if (callback_error) return error;
    std::lock_guard lock(mutex_);
    if (joined_) {
      copied_.block(stream);
      return error;
    }
    if (batch_.has_copies()) {
      c10::StreamGuard guard(stream);
      batch_.CopyBack(!error);
      copied_.record(stream);
    }
    if (stream != *batch_.stream()) batch_.RecordOn(stream);
    batch_.Release();
    joined_ = true;
    return error;
  }

  Batch batch_;
  const Place place_;
  const bool copies_in_order_;
  const std::shared_ptr<const Handle> work_;

  std::mutex mutex_;
  std::atomic<bool> joined_ = false;
  c10::Event copied_{at::kCUDA};
};

class DeviceWork : public OwnWork {
 public:
  DeviceWork(int rank, c10d::OpType type, std::shared_ptr<DeviceCall> call)
      : OwnWork(rank, type), call_(std::move(call)) {}

  ~DeviceWork() override {
    if (finished_ || forked || exiting) return;
    WithoutGil released;
    try {
      call_->Drop();
    } catch (const c10::Error& error) {
      TORCH_WARN("mooncake: dropping unfinished work failed: ", error.msg());
    }
  }

  bool wait(std::chrono::milliseconds timeout) override {
    WaitingEntry entry;
    if (timeout != kNoTimeout || !has_stream()) {
      bool finished;
      const auto error = ErrorOf(mooncake_work_wait(call_->work(), timeout.count(), &finished));
      if (!finished || !has_stream()) Raise(error);
    }
    Raise(call_->Finish());
    finished_ = true;
    Work::synchronize();
    return true;
  }

  void synchronize() override { wait(kNoTimeout); }
  void blockCurrentStream() override { wait(kNoTimeout); }

  bool isCompleted() override {
    Entry entry;
    bool finished;
    ErrorOf(mooncake_work_test(call_->work(), &finished));
    if (finished && !call_->joined() && has_stream()) call_->Finish();
    return finished;
  }

  // As with NCCL the future is complete at once, and carries an event that follows the work.
  c10::intrusive_ptr<Future> getFuture() override {
    WaitingEntry entry;
    if (!has_stream()) Raise(exception());
    std::call_once(future_made_, [this] {
      const c10::Stream spare = call_->SpareStream();
      const std::exception_ptr error = call_->FinishAside(spare);
      Raise(nullptr);
      c10::StreamGuard guard(spare);
      future_ = NewFuture({spare.device()});
      Complete(*future_, call_->batch(), error);
    });
    return future_;
  }

  std::exception_ptr exception() const override {
    Entry entry;
    bool finished;
    return ErrorOf(mooncake_work_test(call_->work(), &finished));
  }

  bool isSuccess() const override { return !exception(); }
  std::vector<at::Tensor> result() override { return call_->batch().results(); }
  int sourceRank() const override { return SourceOf(call_->work()); }
  std::vector<mooncake_handle> handles() const override { return {call_->work()}; }

 private:
  bool has_stream() const { return call_->batch().stream().has_value(); }

  const std::shared_ptr<DeviceCall> call_;
  std::atomic<bool> finished_ = false;
  std::once_flag future_made_;
  c10::intrusive_ptr<Future> future_;
};

}  // namespace mooncake
