// A stack that can be left and come back to.
#pragma once

#include <ucontext.h>

#include <memory>

namespace twin {

class Fiber {
    static constexpr size_t STACK_BYTES = 64 << 10;
    std::unique_ptr<char[]> stack;

#ifdef __x86_64__
    // Where it stopped. swapcontext costs a system call, and a kernel switches millions of times.
    void** top;

    [[gnu::naked, gnu::noinline]] static void exchange(void***, void**) {
        asm("push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15; mov %rsp, (%rdi); mov %rsi, %rsp;"
            "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; ret");
    }

    void prepare(size_t bytes, void (*run)()) {
        top = (void**)(stack.get() + bytes) - 8;
        top[6] = (void*)run;
    }

public:
    void switch_to(Fiber& next) {
        // Called through a pointer, so that the compiler assumes nothing about what it leaves alone.
        static void (*volatile const call)(void***, void**) = exchange;
        call(&top, next.top);
    }
#else
    ucontext_t context;

    void prepare(size_t bytes, void (*run)()) {
        getcontext(&context);
        context.uc_stack = {stack.get(), 0, bytes};
        makecontext(&context, run, 0);
    }

public:
    void switch_to(Fiber& next) { swapcontext(&context, &next.context); }
#endif

    // `run` never returns. The offsets keep the stacks from all falling into the same sets of the host's cache.
    void start_once(unsigned number, void (*run)()) {
        if (stack) return;
        stack.reset(new char[STACK_BYTES]);
        prepare(STACK_BYTES - number % 32 * 128, run);
    }
};

}  // namespace twin
