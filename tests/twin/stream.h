// A stream is a thread and a queue, so work really is asynchronous, and a missing wait shows.
#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "block.h"

struct CUstream_st;

struct Work {
    std::function<void(CUstream_st&)> run;
    // The NCCL communicator that it is an operation of.
    const void* communicator = nullptr;
    bool is_kernel = false;
};

struct CUstream_st {
    int card;
    std::mutex mutex;
    std::condition_variable changed;
    // The first is running.
    std::deque<Work> queue;
    std::optional<std::vector<Work>> captured;
    size_t given = 0, done = 0;
    // A dependent launch overlaps only a kernel just before it.
    bool ends_in_kernel = false;
    twin::Chain chain;

    void add(Work work);

    bool is_capturing() {
        std::lock_guard lock(mutex);
        return captured.has_value();
    }

    size_t mark() {
        std::lock_guard lock(mutex);
        return given;
    }

    void await(size_t mark) {
        std::unique_lock lock(mutex);
        changed.wait(lock, [&] { return done >= mark; });
    }

    [[noreturn]] void serve() {
        for (std::unique_lock lock(mutex);;) {
            changed.wait(lock, [&] { return !queue.empty(); });
            Work& work = queue.front();
            lock.unlock();
            work.run(*this);
            lock.lock();
            queue.pop_front();
            done++;
            changed.notify_all();
        }
    }
};

// The calling thread's card, or -1.
int twin_card();
// Freeing memory does this on a real card, which is how an abort comes to wait for other communicators.
void twin_await_card();
// Whether an operation of another communicator is queued or running on this card.
bool twin_has_other_operation(int card, const void* communicator);
