// Errors and calls that go up to Python. Python implements a few `lazuli::` operators, so the dispatcher
// takes the GIL and carries exceptions both ways, and the adapter needs no Python.h.
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <exception>

#include "adapter.h"

namespace lazuli {
namespace {

// Set once the interpreter is shutting down, when taking the GIL could end the calling thread.
std::atomic<bool> python_is_exiting = false;

// An exception cannot cross the core's frames, so it waits here for the core to return. Any Python code can
// raise one, since signal handlers run wherever the interpreter does.
thread_local std::exception_ptr caught_in_callback;

void user_line(char *out_text, size_t capacity) {
  out_text[0] = '\0';
  try {
    const Stack line = call_python("lazuli::user_line");
    if (!line.empty()) std::snprintf(out_text, capacity, "%s", line[0].toStringRef().c_str());
  } catch (const std::exception &) {
    caught_in_callback = std::current_exception();
  }
}

bool interrupted() {
  try {
    call_python("lazuli::check_signals");
  } catch (const std::exception &) {
    caught_in_callback = std::current_exception();
  }
  return caught_in_callback != nullptr;
}

void warn(const char *message) {
  try {
    call_python("lazuli::warn_storm", {message});
  } catch (const std::exception &) {
    caught_in_callback = std::current_exception();
  }
}

bool all_gather(const int64_t *words, int count, int64_t *out_words, int out_count) {
  try {
    const Stack all = call_python("lazuli::gather_digests", {std::vector<int64_t>(words, words + count)});
    if (all.empty() || all[0].toIntList().size() != static_cast<size_t>(out_count)) return false;
    std::ranges::copy(all[0].toIntVector(), out_words);
    return true;
  } catch (const std::exception &) {
    caught_in_callback = std::current_exception();
    return false;
  }
}

}  // namespace

void check(lz_status status) {
  if (caught_in_callback) [[unlikely]] {
    lz_status_release(status);
    std::rethrow_exception(std::exchange(caught_in_callback, nullptr));
  }
  if (status == nullptr) return;
  const lz_code code = lz_status_code(status);
  const std::string message = lz_status_message(status);
  lz_status_release(status);
  if (code == LZ_BROKEN) call_python("lazuli::raise_rank_error", {message});
  TORCH_CHECK_INDEX(code != LZ_OUT_OF_RANGE, message);
  TORCH_CHECK_WITH(OutOfMemoryError, code != LZ_OUT_OF_MEMORY, message);
  TORCH_CHECK(false, message);
}

bool is_declined(lz_status status) {
  const bool declined = status != nullptr && lz_status_code(status) == LZ_UNIMPLEMENTED;
  if (declined) lz_status_release(status);
  check(declined ? nullptr : status);
  return declined;
}

Stack call_python(const char *name, Stack arguments) {
  if (python_is_exiting) return {};
  c10::Dispatcher::singleton().findSchemaOrThrow(name, "").redispatchBoxed(
      c10::DispatchKeySet(DispatchKey::CPU), &arguments);
  return arguments;
}

void register_python(torch::Library &ops) {
  ops.def("prepare_exit", [] {
    python_is_exiting = true;
    // XLA's threads may yet register destructors, which would run before the core's exit handler. This
    // thread's own destructors run before all of those, so the handler is registered from one.
    thread_local const auto at_exit = c10::make_scope_exit(lz_runtime_prepare_exit);
  });
  static const lz_host host = {user_line, interrupted, warn, all_gather};
  lz_runtime_set_host(&host);
}

}  // namespace lazuli
