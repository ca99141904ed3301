// Groups and buffers, whose calls must end before they are dropped or the interpreter exits.
#pragma once

#include <algorithm>
#include <chrono>
#include <memory>
#include <mutex>
#include <vector>

#include "completer.h"
#include "runtime.h"

namespace mooncake {

using std::chrono::milliseconds;

// How long unfinished calls get.
constexpr milliseconds kGrace{2000};

class Resident {
 public:
  // Gives the calls that many milliseconds, and then ends them.
  using End = mooncake_status (*)(mooncake_handle, int64_t grace_ms);

  // open sets the handle.
  template <typename Open>
  static std::shared_ptr<Resident> Make(End when_dropped, End at_exit, const Open& open) {
    auto made = std::make_shared<Resident>(when_dropped, at_exit);
    Check(open(made->handle_.target()));
    std::lock_guard lock(all_mutex_);
    std::erase_if(all_, [](const auto& resident) { return resident.expired(); });
    all_.push_back(made);
    return made;
  }

  Resident(End when_dropped, End at_exit) : when_dropped_(when_dropped), at_exit_(at_exit) {}

  ~Resident() {
    if (forked || !handle_) return;
    WithoutGil released;
    ErrorOf(when_dropped_(handle_, kGrace.count()));
    // A destructor cannot raise the Ctrl-C that it swallowed, so it leaves another one pending.
    if (std::exchange(callback_error, nullptr)) PyErr_SetInterrupt();
  }

  // Afterwards nothing touches a tensor or takes the GIL in the background.
  static void EndAllAtExit() {
    if (forked) return;
    WithoutGil released;
    exiting = true;
    std::vector<std::shared_ptr<Resident>> residents;
    {
      std::lock_guard lock(all_mutex_);
      for (const auto& resident : all_) residents.push_back(resident.lock());
    }
    const auto deadline = std::chrono::steady_clock::now() + kGrace;
    for (const auto& resident : residents) {
      if (!resident) continue;
      const auto left =
          std::chrono::ceil<milliseconds>(deadline - std::chrono::steady_clock::now());
      ErrorOf(resident->at_exit_(resident->handle_, std::max<int64_t>(left.count(), 0)));
    }
    Completer::Get().Stop(kGrace);
  }

  operator mooncake_handle() const { return handle_; }

 private:
  static inline std::mutex all_mutex_;
  // It is never destroyed, since residents may outlive static destructors.
  static inline auto& all_ = *new std::vector<std::weak_ptr<Resident>>;

  const End when_dropped_, at_exit_;
  Handle handle_;
};

}  // namespace mooncake
