# The settings of the presets asan and tsan. They need Clang.

set(FANFOLD_SANITIZER "" CACHE STRING "address (with undefined behaviour and fuzzing), or thread")
if(NOT FANFOLD_SANITIZER)
  return()
endif()

set(sanitizer_dir ${PROJECT_SOURCE_DIR}/tests/sanitizers)
set(CMAKE_CXX_FLAGS_SANITIZE "-O1 -DNDEBUG -gline-tables-only -fno-omit-frame-pointer")
add_link_options(-fuse-ld=gold)

# With checks on every access, each instruction set takes minutes to compile at the kernels' own
# level. On x86-64 this keeps AVX2 and no SIMD.
function(fanfold_lighten_simd)
  file(GLOB sources ${PROJECT_SOURCE_DIR}/kernels/cpu/simd_*.cc)
  set_property(SOURCE ${sources} TARGET_DIRECTORY fanfold_cpu APPEND PROPERTY COMPILE_OPTIONS
    -O1 -Wno-pass-failed -fno-sanitize=null,object-size,pointer-overflow,alignment
    -fsanitize-address-outline-instrumentation -Wno-unused-command-line-argument
    "-DHWY_BROKEN_TARGETS=(HWY_SSE4|HWY_AVX3|HWY_AVX3_DL)")
endfunction()
cmake_language(DEFER CALL fanfold_lighten_simd)

if(FANFOLD_SANITIZER STREQUAL "address")
  add_compile_definitions(_GLIBCXX_ASSERTIONS)
  add_compile_options(-fsanitize=address,undefined -fno-sanitize-recover=all
                      -fsanitize-ignorelist=${sanitizer_dir}/unchecked.txt)
  add_link_options(-fsanitize=address,undefined)
  # The libraries also count their branches, for the fuzzer.
  add_compile_options(
    "$<$<STREQUAL:$<TARGET_PROPERTY:TYPE>,STATIC_LIBRARY>:-fsanitize=fuzzer-no-link;-fsanitize-coverage-ignorelist=${sanitizer_dir}/uncounted.txt>")
elseif(FANFOLD_SANITIZER STREQUAL "thread")
  # Declared first, so that it is not instrumented itself.
  add_library(fanfold_thread_edges SHARED ${sanitizer_dir}/thread_edges.cc)
  target_compile_options(fanfold_thread_edges PRIVATE -O0)
  link_libraries($<BUILD_INTERFACE:fanfold_thread_edges>)
  add_link_options(LINKER:-rpath,${PROJECT_BINARY_DIR} -fsanitize=thread)
  add_compile_options(-fsanitize=thread)
else()
  message(FATAL_ERROR "FANFOLD_SANITIZER is ${FANFOLD_SANITIZER}, not address or thread")
endif()
