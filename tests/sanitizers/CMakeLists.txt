if(NOT FANFOLD_SANITIZER)
  return()
endif()

add_executable(planted planted.cc)
target_link_libraries(planted PRIVATE fanfold_cpu)
target_compile_options(planted PRIVATE -O0)
set_target_properties(planted PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)

# These reports are wanted, so they stay out of the folder where scripts/sanitize looks for others.
function(fanfold_expect_report mistake report)
  add_test(NAME planted_${mistake} COMMAND planted ${mistake})
  set(options ASAN_OPTIONS UBSAN_OPTIONS TSAN_OPTIONS)
  list(TRANSFORM options APPEND "=string_append::log_path=stderr")
  set_tests_properties(planted_${mistake} PROPERTIES
    PASS_REGULAR_EXPRESSION "${report}" ENVIRONMENT_MODIFICATION "${options}")
endfunction()

if(FANFOLD_SANITIZER STREQUAL "thread")
  fanfold_expect_report(race "ThreadSanitizer: data race.*planted.cc")
else()
  fanfold_expect_report(overrun "AddressSanitizer: use-after-poison")
  fanfold_expect_report(stale "AddressSanitizer: use-after-poison")
  fanfold_expect_report(overflow "runtime error: signed integer overflow")
endif()
