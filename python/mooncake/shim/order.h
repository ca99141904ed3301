// Keeps copies in the group's order. Go orders a group's collectives, but a tensor that is not flat
// is copied in before Go gets the call, and back after Go has finished it.
#pragma once

#include <c10/util/SmallVector.h>

#include <algorithm>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "runtime.h"
#include "tensors.h"

namespace mooncake {

// The addresses from a tensor's first element to its last.
struct Span {
  uintptr_t begin, end;
  bool copied;

  static Span Of(const at::Tensor& tensor, bool copied) {
    // A sparse result replaces the tensor's memory, so the tensor itself stands for that.
    if (tensor.is_sparse()) {
      const auto address = reinterpret_cast<uintptr_t>(tensor.unsafeGetTensorImpl());
      return {address, address + 1, copied};
    }
    if (tensor.numel() == 0) return {0, 0, copied};
    int64_t last = 0;
    for (int64_t i = 0; i < tensor.dim(); ++i) last += (tensor.size(i) - 1) * tensor.stride(i);
    const auto begin = reinterpret_cast<uintptr_t>(tensor.const_data_ptr());
    return {begin, begin + (last + 1) * tensor.element_size(), copied};
  }

  bool Clashes(const Span& other) const {
    return (copied || other.copied) && begin < other.end && other.begin < end;
  }
};

using Spans = c10::SmallVector<Span, 2>;

class StartedCall {
 public:
  virtual ~StartedCall() = default;
  // Puts the results in the outputs, for this thread or on a GPU for the current stream. The call's
  // error is left for its work to raise.
  virtual void Deliver() = 0;
};

// The collectives of a group that were started and not yet delivered, by their numbers.
class Order {
 public:
  void Add(uint64_t number, std::weak_ptr<StartedCall> call, const Spans& outputs) {
    const bool copies = std::ranges::any_of(outputs, &Span::copied);
    std::lock_guard lock(mutex_);
    calls_.emplace(number, Started{std::move(call), outputs, copies});
    with_copies_ += copies;
  }

  void Remove(uint64_t number) {
    std::lock_guard lock(mutex_);
    if (const auto removed = calls_.extract(number)) with_copies_ -= removed.mapped().copies;
  }

  // Removes GPU work that nobody will wait for. It shares a stream, so the last stands for all.
  void Drop(uint64_t number, std::shared_ptr<const Handle> work) {
    std::lock_guard lock(mutex_);
    if (calls_.erase(number) == 0 || number < last_dropped_) return;
    last_dropped_ = number;
    dropped_ = std::move(work);
  }

  // Delivers what a new call must see in one of its tensors.
  void DeliverInto(const at::Tensor& tensor, bool copied) {
    if (!copied && with_copies_ == 0) return;
    const Span span = Span::Of(tensor, copied);
    DeliverIf([&](uint64_t, const Started& call) {
      return std::ranges::any_of(call.outputs, [&](const Span& out) { return out.Clashes(span); });
    });
    if (const auto work = dropped(); work && copied && tensor.is_cuda()) {
      ErrorOf(mooncake_work_follow(*work, StreamOf(Cuda().getStream(tensor.device()))));
    }
    Raise(nullptr);
  }

  // Whoever sees a call finished may also read the outputs of those before it.
  void DeliverCopiesBefore(uint64_t number) {
    if (with_copies_ == 0) return;
    DeliverIf([&](uint64_t own, const Started& call) { return own < number && call.copies; });
  }

 private:
  struct Started {
    std::weak_ptr<StartedCall> call;
    Spans outputs;
    bool copies;
  };

  std::shared_ptr<const Handle> dropped() {
    std::lock_guard lock(mutex_);
    return dropped_;
  }

  template <typename Wanted>
  void DeliverIf(const Wanted& wanted) {
    std::vector<std::shared_ptr<StartedCall>> due;
    {
      std::lock_guard lock(mutex_);
      for (const auto& [number, started] : calls_) {
        if (wanted(number, started)) due.push_back(started.call.lock());
      }
    }
    for (const auto& call : due) {
      if (call && !callback_error) call->Deliver();
    }
  }

  std::atomic<int64_t> with_copies_ = 0;

  std::mutex mutex_;
  std::map<uint64_t, Started> calls_;
  uint64_t last_dropped_ = 0;
  std::shared_ptr<const Handle> dropped_;
};

// A collective's place in its group's order. Sends and receives have none.
struct Place {
  std::shared_ptr<Order> order;
  uint64_t number = 0;

  void DeliverEarlierCopies() const {
    if (order) order->DeliverCopiesBefore(number);
  }

  void Leave() const {
    if (order) order->Remove(number);
  }
};

}  // namespace mooncake
