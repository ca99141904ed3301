// The thread that finishes host work for which nobody waits. Future callbacks and the release of
// tensors take the GIL, which a Go thread must never do.
#pragma once

#include <chrono>
#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>

#include "runtime.h"

namespace mooncake {

class Completer {
 public:
  using Task = std::function<void()>;

  // It is never destroyed, since its thread outlives static destructors.
  static Completer& Get() {
    static Completer* completer = new Completer;
    return *completer;
  }

  // Runs the task once the work has finished.
  void After(mooncake_handle work, Task task) {
    std::call_once(started_, [this] { std::thread([this] { Drain(); }).detach(); });
    mooncake_work_notify(work, Enqueue, reinterpret_cast<uintptr_t>(new Task(std::move(task))));
  }

  // Runs what is ready, for at most that long, and nothing afterwards.
  void Stop(std::chrono::milliseconds grace) {
    std::unique_lock lock(mutex_);
    changed_.wait_for(lock, grace, [this] { return ready_.empty(); });
    stopped_ = true;
  }

 private:
  static void Enqueue(uintptr_t task) {
    Completer& self = Get();
    std::lock_guard lock(self.mutex_);
    self.ready_.push_back(reinterpret_cast<Task*>(task));
    self.changed_.notify_all();
  }

  void Drain() {
    on_completer = true;
    pthread_setname_np(pthread_self(), "mooncake-future");
    std::unique_lock lock(mutex_);
    while (true) {
      changed_.wait(lock, [this] { return !ready_.empty() && !stopped_; });
      Task* task = ready_.front();
      lock.unlock();
      try {
        (*task)();
      } catch (const std::exception& error) {
        TORCH_WARN("mooncake: a future's callback failed: ", error.what());
      }
      delete task;
      lock.lock();
      ready_.pop_front();
      changed_.notify_all();
    }
  }

  std::once_flag started_;
  std::mutex mutex_;
  std::condition_variable changed_;
  // A task stays here while it runs.
  std::deque<Task*> ready_;
  bool stopped_ = false;
};

}  // namespace mooncake
