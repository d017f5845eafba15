// The executor and the timer of a running server.

#ifndef FANFOLD_SERVER_ROUNDS_THREADS_H_
#define FANFOLD_SERVER_ROUNDS_THREADS_H_

#include <memory>

#include "server/rounds/core/executor.h"

namespace fanfold::server {

// Arithmetic runs in a oneTBB arena, and each ParallelFor on up to `threads` threads. Work that
// blocks has a ThreadPool, since a blocked oneTBB thread would be lost to every job.
std::unique_ptr<Executor> MakeTbbExecutor(int threads);

// Reads the system's steady clock, and calls back on a thread of its own.
std::unique_ptr<Timer> MakeThreadTimer();

}  // namespace fanfold::server

#endif  // FANFOLD_SERVER_ROUNDS_THREADS_H_
