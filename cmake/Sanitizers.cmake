# The settings of the presets asan and tsan. They need Clang.

set(FANFOLD_SANITIZER "" CACHE STRING "address (with undefined behaviour and fuzzing), or thread")
if(NOT FANFOLD_SANITIZER)
  return()
endif()

set(sanitizer_dir ${PROJECT_SOURCE_DIR}/tests/sanitizers)
set(CMAKE_CXX_FLAGS_SANITIZE "-O1 -DNDEBUG -gline-tables-only -fno-omit-frame-pointer")
add_link_options(-fuse-ld=gold)

if(FANFOLD_SANITIZER STREQUAL "address")
  add_compile_definitions(_GLIBCXX_ASSERTIONS)
  add_compile_options(-fsanitize=address,undefined -fno-sanitize-recover=all
                      -fsanitize-ignorelist=${sanitizer_dir}/unchecked.txt)
  add_link_options(-fsanitize=address,undefined)
  # The libraries also count their branches, for the fuzzer.
  add_compile_options(
    "$<$<STREQUAL:$<TARGET_PROPERTY:TYPE>,STATIC_LIBRARY>:-fsanitize=fuzzer-no-link;-fsanitize-coverage-ignorelist=${sanitizer_dir}/uncounted.txt>")
else()
  message(FATAL_ERROR "FANFOLD_SANITIZER is ${FANFOLD_SANITIZER}, not address or thread")
endif()
