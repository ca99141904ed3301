// The half of the backend that runs batches and owns the group. backend.h describes the calls.
#pragma once

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "combined_work.h"
#include "device_work.h"
#include "group.h"

namespace mooncake {

struct GroupSettings {
  std::string backend;
  bool on_gpu;
  int rank, size;
  milliseconds timeout;
  std::shared_ptr<Group> group;
  // Set for the default process group, whose end is that of the node.
  std::shared_ptr<Node> owned_node;
};

// How PyTorch's profiler and Work name a call.
struct Label {
  const char* name;
  c10d::OpType type;
  at::TensorList inputs;
};

class Launcher : public c10d::Backend {
 public:
  explicit Launcher(GroupSettings settings)
      : Backend(settings.rank, settings.size),
        settings_(std::move(settings)),
        options_(c10::make_intrusive<Options>(settings_.backend, settings_.timeout)) {}

  const std::string getBackendName() const override { return settings_.backend; }
  c10::intrusive_ptr<Options> getBackendOptions() override { return options_; }
  void setSequenceNumberForGroup() override {}
  uint64_t getSequenceNumberForGroup() override { return collectives_; }

  void setTimeout(milliseconds timeout) override {
    Entry entry;
    Check(mooncake_group_set_timeout(handle(), timeout.count()));
    options_->timeout = timeout;
  }

  void abort() override { settings_.group->Abort(); }

  void shutdown() override {
    if (settings_.owned_node) settings_.owned_node->Close();
    settings_.group->Shutdown();
  }

  // Calls need no grouping to make progress, so these only collect their work. supportsCoalescing
  // stays false, which makes batch_isend_irecv return one work for each operation.
  void startCoalescing() override { coalesced_.emplace(); }

  WorkPtr endCoalescing() override {
    TORCH_CHECK(coalesced_, "mooncake: coalescing was not started");
    std::vector<WorkPtr> parts = *std::exchange(coalesced_, std::nullopt);
    if (parts.size() == 1) return parts[0];
    return c10::make_intrusive<CombinedWork>(rank_, std::move(parts));
  }

  mooncake_handle handle() const { return settings_.group->handle(); }
  Group& group() const { return *settings_.group; }
  bool on_gpu() const { return settings_.on_gpu; }

 protected:
  // Runs the calls that fill adds to a batch. As with NCCL, a blocking call returns no work.
  template <typename CallOptions, typename Fill>
  WorkPtr Run(const Label& label, const CallOptions& options, bool on_gpu, const Fill& fill) {
    WaitingEntry entry;
    const uint64_t number = collectives_.fetch_add(1, std::memory_order_relaxed);
    Trace trace(settings_.backend, label.name, label.inputs);
    // PyTorch's registry of calls in flight cannot hold a null work.
    const bool started = options.asyncOp || c10d::allow_inflight_collective_as_graph_input();
    Batch batch(on_gpu, started, group().silent(), options.timeout, order_.get());
    fill(batch);
    if (started) {
      return Start(label, std::move(batch), {order_, number}, std::move(trace),
                   [&](mooncake_batch* calls) { return mooncake_start(handle(), calls); });
    }
    mooncake_batch calls = batch.Describe();
    const std::exception_ptr error = ErrorOf(mooncake_run(handle(), &calls));
    order_->DeliverCopiesBefore(number);
    batch.CopyBack(!error);
    Raise(batch.refusal() ? batch.refusal() : error);
    return nullptr;
  }

  // Runs count calls of one kind. describe gets the batch, a call and its number.
  template <typename CallOptions, typename Describe>
  WorkPtr RunEach(const Label& label, const CallOptions& options, mooncake_kind kind, size_t count,
                  const Describe& describe) {
    return Run(label, options, on_gpu(), [&](Batch& batch) {
      for (size_t i = 0; i < count; ++i) {
        batch.Add(kind, [&](mooncake_call& call) { describe(batch, call, i); });
      }
    });
  }

  template <typename CallOptions, typename Describe>
  WorkPtr RunOne(const Label& label, const CallOptions& options, mooncake_kind kind,
                 const Describe& describe) {
    return RunEach(label, options, kind, 1,
                   [&](Batch& batch, mooncake_call& call, size_t) { describe(batch, call); });
  }

  WorkPtr Post(const Label& label, mooncake_kind kind, const std::vector<at::Tensor>& tensors,
               int peer, int tag) {
    WaitingEntry entry;
    Trace trace(settings_.backend, label.name, label.inputs);
    Batch batch(on_gpu(), /*started=*/true, group().silent(), c10d::kUnsetTimeout,
                /*order=*/nullptr);
    batch.Add(kind, [&](mooncake_call& call) {
      call.input = batch.Output(Only(tensors), kind == MOONCAKE_SEND ? kRead : kWritten);
    });
    if (batch.refusal()) {
      mooncake_batch calls = batch.Describe();
      mooncake_post(handle(), &calls, kind, peer, tag);
      Raise(batch.refusal());
    }
    return Start(label, std::move(batch), Place{}, std::move(trace), [&](mooncake_batch* calls) {
      return mooncake_post(handle(), calls, kind, peer, tag);
    });
  }

  void DeliverCopies() { order_->DeliverCopiesBefore(collectives_); }

 private:
  template <typename Begin>
  WorkPtr Start(const Label& label, Batch batch, const Place& place, Trace trace,
                const Begin& begin) {
    const std::exception_ptr refusal = batch.refusal();
    // The batch is described only once it lies where it will stay.
    const auto launch = [&](Batch& settled) {
      mooncake_batch calls = settled.Describe();
      return begin(&calls);
    };
    const auto enlist = [&](auto call) {
      if (place.order) place.order->Add(place.number, call, call->batch().outputs());
      return call;
    };
    WorkPtr work;
    if (batch.on_gpu()) {
      work = c10::make_intrusive<DeviceWork>(
          rank_, label.type, enlist(std::make_shared<DeviceCall>(std::move(batch), place, launch)));
    } else {
      work = c10::make_intrusive<HostWork>(
          rank_, label.type,
          enlist(std::make_shared<HostCall>(std::move(batch), place, std::move(trace), launch)));
    }
    Raise(refusal);
    if (coalesced_) coalesced_->push_back(work);
    return work;
  }

  const GroupSettings settings_;
  const c10::intrusive_ptr<Options> options_;
  const std::shared_ptr<Order> order_ = std::make_shared<Order>();
  std::atomic<uint64_t> collectives_ = 0;
  std::optional<std::vector<WorkPtr>> coalesced_;
};

}  // namespace mooncake
