#pragma once

#include <ucontext.h>

#include <cstddef>
#include <cstdint>

namespace emulation {

#ifdef __x86_64__

/// A thread of control with a stack of its own. The C library's switch makes a system call, and a
/// kernel switches millions of times.
class Fiber {
 public:
  /// `body` must never return.
  void start(char* stack, size_t bytes, void (*body)()) {
    top_ = reinterpret_cast<void**>(stack + bytes) - 2;
    *top_ = reinterpret_cast<void*>(body);
    top_ -= kSavedRegisters;
  }

  /// Suspends this fiber, which is running, and resumes `other`.
  void switch_to(Fiber& other) { exchange(&top_, other.top_); }

 private:
  static constexpr int kSavedRegisters = 6;

  [[gnu::naked, gnu::noipa]] static void exchange(void***, void**) {
    asm("push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15;"
        "mov %rsp, (%rdi); mov %rsi, %rsp;"
        "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp;"
        "ret");
  }

  void** top_ = nullptr;
};

#else

class Fiber {
 public:
  void start(char* stack, size_t bytes, void (*body)()) {
    getcontext(&context_);
    context_.uc_stack = {.ss_sp = stack, .ss_size = bytes};
    makecontext(&context_, body, 0);
  }

  void switch_to(Fiber& other) { swapcontext(&context_, &other.context_); }

 private:
  ucontext_t context_ = {};
};

#endif

}  // namespace emulation
