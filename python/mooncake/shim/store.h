// PyTorch's store, as Go calls it.
#pragma once

#include <string>
#include <torch/csrc/distributed/c10d/Store.hpp>
#include <vector>

#include "runtime.h"

namespace mooncake {

class StoreAdapter {
 public:
  explicit StoreAdapter(c10::intrusive_ptr<c10d::Store> store) : store_(std::move(store)) {}
  mooncake_store Describe() { return {this, Set, Peek}; }

 private:
  // A failure is left to Go, since a rank that rejoins can do without the store.
  template <typename Use>
  static const char* With(void* self, const Use& use) {
    try {
      use(*static_cast<StoreAdapter*>(self)->store_);
      return nullptr;
    } catch (const py::error_already_set& error) {
      // It may be a Ctrl-C.
      callback_error = std::current_exception();
      answer_ = error.what();
    } catch (const c10::Error& error) {
      answer_ = error.msg();
    } catch (const std::exception& error) {
      answer_ = error.what();
    }
    return answer_.c_str();
  }

  static const char* Set(void* self, char* key, void* value, int64_t bytes) {
    const auto* first = static_cast<uint8_t*>(value);
    return With(self,
                [&](c10d::Store& store) { store.set(key, std::vector(first, first + bytes)); });
  }

  static const char* Peek(void* self, char* key, void** value, int64_t* bytes) {
    return With(self, [&](c10d::Store& store) {
      if (!store.check({key})) return;
      answer_ = store.get_to_str(key);
      *value = answer_.data();
      *bytes = std::ssize(answer_);
    });
  }

  static inline thread_local std::string answer_;
  const c10::intrusive_ptr<c10d::Store> store_;
};

}  // namespace mooncake
