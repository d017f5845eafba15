// Shows ThreadSanitizer the orderings that Abseil, gRPC, oneTBB and libstdc++ promise. The system's
// builds of them are not instrumented, so it would report whatever they protect. Each function here
// is linked ahead of the library's own, and calls it.

#include <dlfcn.h>
#include <grpc/grpc.h>
#include <oneapi/tbb/task_arena.h>

#include <mutex>
#include <string>

#include "absl/synchronization/blocking_counter.h"
#include "absl/synchronization/mutex.h"
#include "absl/synchronization/notification.h"

// NOLINTBEGIN(bugprone-reserved-identifier)
extern "C" {
void __tsan_acquire(const void* address);
void __tsan_release(const void* address);
void AnnotateIgnoreReadsBegin(const char* file, int line);
void AnnotateIgnoreReadsEnd(const char* file, int line);
}
// NOLINTEND(bugprone-reserved-identifier)

namespace {

// The library's function of the same name as the caller. A method takes its object first.
template <typename Signature>
[[gnu::noinline]] Signature* Original() {
  Dl_info caller{};
  dladdr(__builtin_return_address(0), &caller);
  return reinterpret_cast<Signature*>(dlsym(RTLD_NEXT, caller.dli_sname));
}

// When it ends, this thread comes after whichever released `address`.
struct AcquireAfter {
  ~AcquireAfter() { __tsan_acquire(address); }
  const void* address;
};

// For a wait, which gives a mutex up and takes it again.
struct ReleaseMeanwhile : AcquireAfter {
  explicit ReleaseMeanwhile(const void* mutex) : AcquireAfter{mutex} { __tsan_release(mutex); }
};

// Stands for the messages of all statuses.
const char kStatusMessages = 0;

}  // namespace

// std::runtime_error::~runtime_error, by its symbol. Copies of an exception share their text, which
// the last of them frees, after the others have ended.
extern "C" void _ZNSt13runtime_errorD2Ev(void* error) {
  static auto* const original = Original<void(void*)>();
  static std::mutex one_at_a_time;
  const std::lock_guard lock(one_at_a_time);
  original(error);
}

namespace absl {

void Mutex::Lock() {
  static auto* const original = Original<void(Mutex*)>();
  const AcquireAfter edge{this};
  original(this);
}

bool Mutex::TryLock() {
  static auto* const original = Original<bool(Mutex*)>();
  const bool locked = original(this);
  if (locked) __tsan_acquire(this);
  return locked;
}

void Mutex::LockWhen(const Condition& condition) {
  static auto* const original = Original<void(Mutex*, const Condition&)>();
  const AcquireAfter edge{this};
  original(this, condition);
}

bool Mutex::LockWhenWithDeadline(const Condition& condition, Time deadline) {
  static auto* const original = Original<bool(Mutex*, const Condition&, Time)>();
  const AcquireAfter edge{this};
  return original(this, condition, deadline);
}

void Mutex::Unlock() {
  static auto* const original = Original<void(Mutex*)>();
  __tsan_release(this);
  original(this);
}

void Mutex::ReaderLock() {
  static auto* const original = Original<void(Mutex*)>();
  const AcquireAfter edge{this};
  original(this);
}

void Mutex::ReaderUnlock() {
  static auto* const original = Original<void(Mutex*)>();
  __tsan_release(this);
  original(this);
}

bool Mutex::AwaitCommon(const Condition& condition, synchronization_internal::KernelTimeout limit) {
  static auto* const original = Original<bool(Mutex*, const Condition&, decltype(limit))>();
  const ReleaseMeanwhile edge(this);
  return original(this, condition, limit);
}

bool CondVar::WaitCommon(Mutex* mutex, synchronization_internal::KernelTimeout limit) {
  static auto* const original = Original<bool(CondVar*, Mutex*, decltype(limit))>();
  const ReleaseMeanwhile edge(mutex);
  return original(this, mutex, limit);
}

// It runs under the mutex, but inside the functions above, and on any thread.
bool Condition::Eval() const {
  static auto* const original = Original<bool(const Condition*)>();
  AnnotateIgnoreReadsBegin(__FILE__, __LINE__);
  const bool holds = original(this);
  AnnotateIgnoreReadsEnd(__FILE__, __LINE__);
  return holds;
}

void Notification::Notify() {
  static auto* const original = Original<void(Notification*)>();
  __tsan_release(&notified_yet_);
  original(this);
}

void Notification::WaitForNotification() const {
  static auto* const original = Original<void(const Notification*)>();
  const AcquireAfter edge{&notified_yet_};
  original(this);
}

bool BlockingCounter::DecrementCount() {
  static auto* const original = Original<bool(BlockingCounter*)>();
  __tsan_release(&count_);
  return original(this);
}

void BlockingCounter::Wait() {
  static auto* const original = Original<void(BlockingCounter*)>();
  const AcquireAfter edge{&count_};
  original(this);
}

}  // namespace absl

// Every operation on a completion queue starts here, and comes before its event.
bool grpc_cq_begin_op(grpc_completion_queue* queue, void* tag) {
  static auto* const original = Original<bool(grpc_completion_queue*, void*)>();
  __tsan_release(tag);
  return original(queue, tag);
}

// A call's status message is made into a slice before the event that delivers it.
grpc_slice grpc_slice_from_cpp_string(std::string text) {
  static auto* const original = Original<grpc_slice(std::string)>();
  const grpc_slice slice = original(std::move(text));
  __tsan_release(&kStatusMessages);
  return slice;
}

grpc_event grpc_completion_queue_next(grpc_completion_queue* queue, gpr_timespec deadline,
                                      void* reserved) {
  static auto* const original = Original<decltype(grpc_completion_queue_next)>();
  const grpc_event event = original(queue, deadline, reserved);
  if (event.type == GRPC_OP_COMPLETE) {
    __tsan_acquire(event.tag);
    __tsan_acquire(&kStatusMessages);
  }
  return event;
}

// A slice is made before it is destroyed.
grpc_slice grpc_slice_new_with_user_data(void* bytes, size_t size, void (*destroy)(void*),
                                         void* user_data) {
  static auto* const original = Original<decltype(grpc_slice_new_with_user_data)>();
  auto* const owner = new std::pair(destroy, user_data);
  __tsan_release(owner);
  const auto destroy_owner = [](void* held) {
    __tsan_acquire(held);
    const auto* const pair = static_cast<decltype(owner)>(held);
    pair->first(pair->second);
    delete pair;
  };
  return original(bytes, size, destroy_owner, owner);
}

namespace tbb::detail::r1 {

namespace {

// Runs a task after whatever the thread that handed it over had done.
struct OrderedTask final : d1::task {
  explicit OrderedTask(d1::task& given) : inner(given) { __tsan_release(this); }
  d1::task& Unwrap() {
    __tsan_acquire(this);
    d1::task& given = inner;
    delete this;
    return given;
  }
  d1::task* execute(d1::execution_data& data) override { return Unwrap().execute(data); }
  d1::task* cancel(d1::execution_data& data) override { return Unwrap().cancel(data); }

  d1::task& inner;
};

}  // namespace

void enqueue(d1::task& task, d1::task_arena_base* arena) {
  static auto* const original = Original<void(d1::task&, d1::task_arena_base*)>();
  original(*new OrderedTask(task), arena);
}

void spawn(d1::task& task, d1::task_group_context& context) {
  static auto* const original = Original<void(d1::task&, d1::task_group_context&)>();
  original(*new OrderedTask(task), context);
}

// The tasks of a parallel_for end before it returns. The last one lowers the wait's atomic count in
// instrumented code, but the library reads it. The count is the second of the wait's two words.
void execute_and_wait(d1::task& task, d1::task_group_context& task_context, d1::wait_context& wait,
                      d1::task_group_context& wait_context) {
  static auto* const original = Original<decltype(execute_and_wait)>();
  original(task, task_context, wait, wait_context);
  static_assert(sizeof(wait) == 2 * sizeof(uint64_t));
  __tsan_acquire(reinterpret_cast<const uint64_t*>(&wait) + 1);
}

// An arena that is full runs a caller's function on one of its own threads.
void execute(d1::task_arena_base& arena, d1::delegate_base& function) {
  struct OrderedFunction final : d1::delegate_base {
    explicit OrderedFunction(d1::delegate_base& given) : inner(given) {}
    bool operator()() const override {
      __tsan_acquire(this);
      const bool result = inner();
      __tsan_release(this);
      return result;
    }

    d1::delegate_base& inner;
  };
  static auto* const original = Original<void(d1::task_arena_base&, d1::delegate_base&)>();
  OrderedFunction ordered(function);
  __tsan_release(&ordered);
  const AcquireAfter acquire{&ordered};
  original(arena, ordered);
}

// A task's memory is freed before it is used again.
void* allocate(d1::small_object_pool*& pool, size_t bytes) {
  static auto* const original = Original<void*(d1::small_object_pool*&, size_t)>();
  void* const memory = original(pool, bytes);
  __tsan_acquire(memory);
  return memory;
}

void* allocate(d1::small_object_pool*& pool, size_t bytes, const d1::execution_data& data) {
  static auto* const original =
      Original<void*(d1::small_object_pool*&, size_t, const d1::execution_data&)>();
  void* const memory = original(pool, bytes, data);
  __tsan_acquire(memory);
  return memory;
}

void deallocate(d1::small_object_pool& pool, void* memory, size_t bytes,
                const d1::execution_data& data) {
  static auto* const original =
      Original<void(d1::small_object_pool&, void*, size_t, const d1::execution_data&)>();
  __tsan_release(memory);
  original(pool, memory, bytes, data);
}

}  // namespace tbb::detail::r1
