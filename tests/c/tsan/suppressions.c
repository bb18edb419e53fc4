// The plugin is not instrumented, so ThreadSanitizer cannot see how it orders its threads. No report with
// Lazuli's code at either end is suppressed.

// The sanitizer chooses the names.
// NOLINTBEGIN(bugprone-reserved-identifier)

// These leave out the plugin's own calls of memcpy, free and the like. Only it calls into the other two.
__attribute__((visibility("default"))) const char *__tsan_default_suppressions(void) {
  return "called_from_lib:xla_cpu_pjrt.so\n"
         "called_from_lib:libstdc++.so\n"
         "called_from_lib:libgcc_s.so\n"
         // glibc frees the plugin's thread-local variables of an ended thread, under a lock that is not seen.
         "race:_dl_deallocate_tls\n";
}

__attribute__((visibility("default"))) const char *__tsan_default_options(void) { return "halt_on_error=1"; }

// NOLINTEND(bugprone-reserved-identifier)
