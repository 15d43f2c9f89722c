#include "support/stack.h"

#include <pthread.h>

#include <cstdint>
#include <cstring>
#include <exception>

#include "support/text.h"
#include "tilewright/error.h"

namespace tilewright {
namespace {

constexpr size_t kNewStackBytes = size_t{64} << 20;  // only the pages that are used cost memory

/// The lowest address of this thread's stack, or 0 if the system does not tell.
uintptr_t stack_limit() {
#ifdef __APPLE__
  return reinterpret_cast<uintptr_t>(pthread_get_stackaddr_np(pthread_self())) -
         pthread_get_stacksize_np(pthread_self());
#else
  pthread_attr_t attributes;
  if (pthread_getattr_np(pthread_self(), &attributes) != 0) return 0;
  void* lowest = nullptr;
  size_t size = 0;
  pthread_attr_getstack(&attributes, &lowest, &size);
  pthread_attr_destroy(&attributes);
  return reinterpret_cast<uintptr_t>(lowest);
#endif
}

}  // namespace

bool stack_is_low(size_t needed) {
  thread_local const uintptr_t limit = stack_limit();
  return reinterpret_cast<uintptr_t>(__builtin_frame_address(0)) - limit < needed;
}

void run_on_new_stack(const std::function<void()>& work) {
  struct Job {
    const std::function<void()>& work;
    std::exception_ptr failure;
  } job = {work, nullptr};
  const auto run = [](void* given) -> void* {
    Job& own = *static_cast<Job*>(given);
    try {
      own.work();
    } catch (...) {
      own.failure = std::current_exception();
    }
    return nullptr;
  };
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, kNewStackBytes);
  pthread_t thread;
  const int error = pthread_create(&thread, &attributes, run, &job);
  pthread_attr_destroy(&attributes);
  if (error != 0) {
    throw Error(cat("this kernel needs more stack than the thread has, and no other can start: ",
                    std::strerror(error), "; call it from a thread with a larger stack"));
  }
  pthread_join(thread, nullptr);
  if (job.failure) std::rethrow_exception(job.failure);
}

}  // namespace tilewright
