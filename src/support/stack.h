#pragma once

// Protection against stack overflow. A function whose recursion depth depends on the user's kernel
// starts with
//
//   if (stack_is_low()) return on_new_stack([&] { return same_function(same_arguments); });

#include <cstddef>
#include <functional>
#include <optional>
#include <type_traits>

namespace tilewright {

/// Whether this thread has less than `needed` bytes of stack left. The default is enough for one
/// more level of a recursion, and to throw an error from there.
bool stack_is_low(size_t needed = size_t{16} << 10);

/// Runs `work` on a thread with a large stack, waits for it, and rethrows its exception.
/// `work` must not use thread-local state, such as the current Builder, or call into Python.
void run_on_new_stack(const std::function<void()>& work);

template <class Work>
auto on_new_stack(Work work) {
  if constexpr (std::is_void_v<decltype(work())>) {
    run_on_new_stack(work);
  } else {
    std::optional<decltype(work())> result;
    run_on_new_stack([&] { result.emplace(work()); });
    return std::move(*result);
  }
}

}  // namespace tilewright
