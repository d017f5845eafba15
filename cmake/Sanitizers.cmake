# The settings of the presets asan, asan-quick and tsan. They need Clang.

set(FANFOLD_SANITIZER "" CACHE STRING "address (with undefined behaviour), or thread")
option(FANFOLD_SANITIZER_QUICK "Sanitize without optimizing, and leave the fuzzer out" OFF)
if(NOT FANFOLD_SANITIZER)
  return()
endif()

set(sanitizer_dir ${PROJECT_SOURCE_DIR}/tests/sanitizers)
set(sanitizer_level -O1)
set(simd_left_out HWY_SSE4|HWY_AVX3)
if(FANFOLD_SANITIZER_QUICK)
  set(sanitizer_level -O0)
  string(APPEND simd_left_out |HWY_AVX2)
endif()
set(CMAKE_CXX_FLAGS_SANITIZE "${sanitizer_level} -DNDEBUG -gline-tables-only -fno-omit-frame-pointer")
add_link_options(-fuse-ld=lld)

# With their own options and every check, the SIMD loops take minutes for each instruction set.
function(fanfold_lighten_simd)
  get_target_property(sources fanfold_cpu FANFOLD_SIMD_SOURCES)
  set_property(SOURCE ${sources} TARGET_DIRECTORY fanfold_cpu APPEND PROPERTY COMPILE_OPTIONS
    ${sanitizer_level} -Wno-pass-failed -fno-sanitize=null,object-size,pointer-overflow,alignment
    -fsanitize-address-outline-instrumentation -Wno-unused-command-line-argument
    "-DHWY_BROKEN_TARGETS=(${simd_left_out})")
endfunction()
cmake_language(DEFER CALL fanfold_lighten_simd)

if(FANFOLD_SANITIZER STREQUAL "address")
  add_compile_definitions(_GLIBCXX_ASSERTIONS)
  add_compile_options(-fsanitize=address,undefined -fno-sanitize-recover=all
                      -fsanitize-ignorelist=${sanitizer_dir}/unchecked.txt)
  add_link_options(-fsanitize=address,undefined)
  if(NOT FANFOLD_SANITIZER_QUICK)
    # The libraries also count their branches, for the fuzzer.
    set(FANFOLD_FUZZER ON)
    set(counting -fsanitize=fuzzer-no-link
                 -fsanitize-coverage-ignorelist=${sanitizer_dir}/uncounted.txt)
    add_compile_options("$<$<STREQUAL:$<TARGET_PROPERTY:TYPE>,STATIC_LIBRARY>:${counting}>")
  endif()
elseif(FANFOLD_SANITIZER STREQUAL "thread")
  # Declared first, so that it is not instrumented itself.
  add_library(fanfold_thread_edges SHARED ${sanitizer_dir}/thread_edges.cc)
  target_compile_options(fanfold_thread_edges PRIVATE -O0)
  link_libraries($<BUILD_INTERFACE:fanfold_thread_edges>)
  # As an option too, which puts it ahead of every library.
  add_link_options($<TARGET_FILE:fanfold_thread_edges> LINKER:-rpath,${PROJECT_BINARY_DIR}
                   -fsanitize=thread)
  add_compile_options(-fsanitize=thread)
else()
  message(FATAL_ERROR "FANFOLD_SANITIZER is ${FANFOLD_SANITIZER}, not address or thread")
endif()
