// Each of PyTorch's operations, as calls of the C interface.
#pragma once

#include "launcher.h"

namespace mooncake {

using c10d::OpType;
using Tensors = std::vector<at::Tensor>;
using TensorLists = std::vector<Tensors>;

class Backend : public Launcher {
 public:
  using Launcher::Launcher;

  WorkPtr allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    return RunOne({"all_reduce", OpType::ALLREDUCE, tensors}, options, MOONCAKE_ALL_REDUCE,
                  [&](Batch& batch, mooncake_call& call) {
                    AllReduce(batch, call, Only(tensors), options.reduceOp);
                  });
  }

  WorkPtr allreduce_sparse(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    return allreduce(tensors, options);
  }

  WorkPtr allreduce_coalesced(Tensors& tensors,
                              const c10d::AllreduceCoalescedOptions& options) override {
    return RunEach({"all_reduce", OpType::ALLREDUCE_COALESCED, tensors}, options,
                   MOONCAKE_ALL_REDUCE, tensors.size(),
                   [&](Batch& batch, mooncake_call& call, size_t i) {
                     AllReduce(batch, call, tensors[i], options.reduceOp);
                   });
  }

  WorkPtr reduce(Tensors& tensors, const c10d::ReduceOptions& options) override {
    return RunOne({"reduce", OpType::REDUCE, tensors}, options, MOONCAKE_REDUCE,
                  [&](Batch& batch, mooncake_call& call) {
                    call.root = options.rootRank;
                    call.input = batch.Output(Only(tensors), call.root == rank_ ? kUpdated : kRead);
                    batch.Reduction(call, options.reduceOp);
                  });
  }

  WorkPtr broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override {
    return RunOne({"broadcast", OpType::BROADCAST, tensors}, options, MOONCAKE_BROADCAST,
                  [&](Batch& batch, mooncake_call& call) {
                    call.root = options.rootRank;
                    call.input = batch.Output(Only(tensors), call.root == rank_ ? kRead : kWritten);
                  });
  }

  WorkPtr allgather(TensorLists& outputs, Tensors& inputs,
                    const c10d::AllgatherOptions& options) override {
    return RunOne(
        {"all_gather", OpType::ALLGATHER, inputs}, options, MOONCAKE_ALL_GATHER_LIST,
        [&](Batch& batch, mooncake_call& call) { Move(batch, call, Only(outputs), Only(inputs)); });
  }

  WorkPtr _allgather_base(at::Tensor& output, at::Tensor& input,
                          const c10d::AllgatherOptions& options) override {
    return RunOne({"all_gather", OpType::_ALLGATHER_BASE, input}, options, MOONCAKE_ALL_GATHER,
                  [&](Batch& batch, mooncake_call& call) { Move(batch, call, output, input); });
  }

  // outputs[r][i] gets inputs[i] of rank r.
  WorkPtr allgather_coalesced(TensorLists& outputs, Tensors& inputs,
                              const c10d::AllgatherOptions& options) override {
    return RunEach({"all_gather", OpType::ALLGATHER_COALESCED, inputs}, options,
                   MOONCAKE_ALL_GATHER_LIST, inputs.size(),
                   [&](Batch& batch, mooncake_call& call, size_t i) {
                     Tensors column;
                     for (const Tensors& row : outputs) column.push_back(Paired(row, inputs, i));
                     Move(batch, call, column, inputs[i]);
                   });
  }

  WorkPtr allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::AllgatherOptions& options) override {
    return RunEach({"all_gather", OpType::COALESCED, inputs}, options, MOONCAKE_ALL_GATHER,
                   inputs.size(), [&](Batch& batch, mooncake_call& call, size_t i) {
                     Move(batch, call, Paired(outputs, inputs, i), inputs[i]);
                   });
  }

  WorkPtr gather(TensorLists& outputs, Tensors& inputs,
                 const c10d::GatherOptions& options) override {
    return RunOne({"gather", OpType::GATHER, inputs}, options, MOONCAKE_GATHER_LIST,
                  [&](Batch& batch, mooncake_call& call) {
                    call.root = options.rootRank;
                    Move(batch, call, AtRoot(call, outputs), Only(inputs));
                  });
  }

  // This overrides only in the versions of PyTorch that have it.
  WorkPtr gather_into_tensor(at::Tensor& output, at::Tensor& input,
                             const c10d::GatherOptions& options) {
    return RunOne({"gather", OpType::GATHER, input}, options, MOONCAKE_GATHER,
                  [&](Batch& batch, mooncake_call& call) {
                    call.root = options.rootRank;
                    Move(batch, call, at::TensorList(&output, call.root == rank_ ? 1 : 0), input);
                  });
  }

  WorkPtr scatter(Tensors& outputs, TensorLists& inputs,
                  const c10d::ScatterOptions& options) override {
    return RunOne({"scatter", OpType::SCATTER, First(inputs)}, options, MOONCAKE_SCATTER_LIST,
                  [&](Batch& batch, mooncake_call& call) {
                    call.root = options.rootRank;
                    Move(batch, call, Only(outputs), AtRoot(call, inputs));
                  });
  }

  WorkPtr reduce_scatter(Tensors& outputs, TensorLists& inputs,
                         const c10d::ReduceScatterOptions& options) override {
    return RunOne({"reduce_scatter", OpType::REDUCE_SCATTER, First(inputs)}, options,
                  MOONCAKE_REDUCE_SCATTER_LIST, [&](Batch& batch, mooncake_call& call) {
                    Move(batch, call, Only(outputs), Only(inputs));
                    batch.Reduction(call, options.reduceOp);
                  });
  }

  WorkPtr _reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                               const c10d::ReduceScatterOptions& options) override {
    return RunOne({"reduce_scatter", OpType::_REDUCE_SCATTER_BASE, input}, options,
                  MOONCAKE_REDUCE_SCATTER, [&](Batch& batch, mooncake_call& call) {
                    Move(batch, call, output, input);
                    batch.Reduction(call, options.reduceOp);
                  });
  }

  WorkPtr reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::ReduceScatterOptions& options) override {
    return RunEach({"reduce_scatter", OpType::COALESCED, inputs}, options, MOONCAKE_REDUCE_SCATTER,
                   inputs.size(), [&](Batch& batch, mooncake_call& call, size_t i) {
                     Move(batch, call, Paired(outputs, inputs, i), inputs[i]);
                     batch.Reduction(call, options.reduceOp);
                   });
  }

  WorkPtr alltoall_base(at::Tensor& output, at::Tensor& input, std::vector<int64_t>& output_splits,
                        std::vector<int64_t>& input_splits,
                        const c10d::AllToAllOptions& options) override {
    return RunOne({"all_to_all", OpType::ALLTOALL_BASE, input}, options, MOONCAKE_ALL_TO_ALL,
                  [&](Batch& batch, mooncake_call& call) {
                    Move(batch, call, output, input);
                    call.input = batch.Split(call.input, input, input_splits);
                    call.output = batch.Split(call.output, output, output_splits);
                  });
  }

  WorkPtr alltoall(Tensors& outputs, Tensors& inputs,
                   const c10d::AllToAllOptions& options) override {
    return RunOne({"all_to_all", OpType::ALLTOALL, inputs}, options, MOONCAKE_ALL_TO_ALL_LIST,
                  [&](Batch& batch, mooncake_call& call) { Move(batch, call, outputs, inputs); });
  }

  WorkPtr send(Tensors& tensors, int to, int tag) override {
    return Post({"send", OpType::SEND, tensors}, MOONCAKE_SEND, tensors, to, tag);
  }

  WorkPtr recv(Tensors& tensors, int from, int tag) override {
    return Post({"recv", OpType::RECV, tensors}, MOONCAKE_RECV, tensors, from, tag);
  }

  WorkPtr recvAnysource(Tensors& tensors, int tag) override {
    return Post({"recvAnySource", OpType::RECVANYSOURCE, tensors}, MOONCAKE_RECV, tensors,
                MOONCAKE_ANY_SOURCE, tag);
  }

  // A barrier holds back the host, so it runs there on either backend, and needs no GPU of its own.
  WorkPtr barrier(const c10d::BarrierOptions& options) override {
    return Run({"barrier", OpType::BARRIER}, options, /*on_gpu=*/false, [&](Batch& batch) {
      const auto no_arguments = [](mooncake_call&) {};
      if (on_gpu()) {
        DeliverCopies();
        Await(CurrentStreamInUse());
        batch.Add(MOONCAKE_SYNCHRONIZE, no_arguments);
      }
      batch.Add(MOONCAKE_BARRIER, no_arguments);
    });
  }

  // Any barrier that times out names all of the late ranks, on every rank.
  void monitoredBarrier(const c10d::BarrierOptions& options, bool /*wait_all_ranks*/) override {
    if (WorkPtr work = barrier({.timeout = options.timeout, .asyncOp = false})) work->wait();
  }

 private:
  static void AllReduce(Batch& batch, mooncake_call& call, const at::Tensor& tensor,
                        const c10d::ReduceOp& op) {
    if (!tensor.is_sparse()) call.input = batch.Output(tensor, kUpdated);
    batch.Reduction(call, op);
    if (tensor.is_sparse()) batch.Sparse(call, tensor);
  }

  static void Move(Batch& batch, mooncake_call& call, at::TensorList outputs,
                   at::TensorList inputs) {
    call.input = batch.Side(inputs, kRead);
    call.output = batch.Output(outputs);
  }

  static const at::Tensor& Paired(const Tensors& outputs, const Tensors& inputs, size_t i) {
    TORCH_CHECK_VALUE(outputs.size() == inputs.size(), "a coalesced call has ", inputs.size(),
                      " inputs, but ", outputs.size(), " outputs");
    return outputs[i];
  }

  static at::TensorList First(const TensorLists& lists) {
    return lists.empty() ? at::TensorList() : lists[0];
  }

  at::TensorList AtRoot(const mooncake_call& call, const TensorLists& lists) const {
    return call.root == rank_ ? Only(lists) : at::TensorList();
  }
};

}  // namespace mooncake
