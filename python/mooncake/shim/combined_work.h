// What all of our works have in common, and the work of all calls that a coalescing manager saw.
#pragma once

#include <algorithm>
#include <torch/csrc/distributed/c10d/Work.hpp>
#include <vector>

#include "mooncake.h"

namespace mooncake {

using WorkPtr = c10::intrusive_ptr<c10d::Work>;

class OwnWork : public c10d::Work {
 public:
  using Work::Work;
  // Returns Go's works, which live as long as this one.
  virtual std::vector<mooncake_handle> handles() const = 0;
};

class CombinedWork : public OwnWork {
 public:
  CombinedWork(int rank, std::vector<WorkPtr> parts)
      : OwnWork(rank, c10d::OpType::COALESCED), parts_(std::move(parts)) {}

  bool wait(std::chrono::milliseconds timeout) override {
    for (const WorkPtr& part : parts_) part->wait(timeout);
    return true;
  }

  bool isCompleted() override {
    return std::ranges::all_of(parts_, [](const WorkPtr& part) { return part->isCompleted(); });
  }

  std::exception_ptr exception() const override {
    for (const WorkPtr& part : parts_) {
      if (std::exception_ptr error = part->exception()) return error;
    }
    return nullptr;
  }

  bool isSuccess() const override { return !exception(); }

  std::vector<at::Tensor> result() override {
    std::vector<at::Tensor> all;
    for (const WorkPtr& part : parts_) std::ranges::copy(part->result(), std::back_inserter(all));
    return all;
  }

  std::vector<mooncake_handle> handles() const override {
    std::vector<mooncake_handle> all;
    for (const WorkPtr& part : parts_) {
      std::ranges::copy(static_cast<OwnWork&>(*part).handles(), std::back_inserter(all));
    }
    return all;
  }

 private:
  const std::vector<WorkPtr> parts_;
};

}  // namespace mooncake
