# fanfold_test(NAME SOURCES a.cc ... LIBRARIES ...): one GoogleTest program, run as one CTest test.
function(fanfold_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;LIBRARIES")
  add_executable(${name} ${arg_SOURCES})
  target_link_libraries(${name} PRIVATE ${arg_LIBRARIES} fanfold_test_settings GTest::gmock GTest::gtest_main)
  # Tests spend their time in the code under test, so their own is compiled for a quick build.
  target_compile_options(${name} PRIVATE -O0)
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
  add_test(NAME ${name} COMMAND ${name})
  set_tests_properties(${name} PROPERTIES TIMEOUT 600
    ENVIRONMENT "FANFOLD_BIN_DIR=${PROJECT_BINARY_DIR}/bin;RC_PARAMS=seed=1")
endfunction()

set(CMAKE_BUILD_RPATH ${PROJECT_BINARY_DIR}/lib)  # Where the CUDA module is.

add_subdirectory(bench/serving)
add_subdirectory(bench/bandwidth)
add_subdirectory(support)
add_subdirectory(client/cpp)
add_subdirectory(client/load)
add_subdirectory(bench/kernels)
add_subdirectory(kernels)
add_subdirectory(base)
add_subdirectory(proto)
add_subdirectory(server)
add_subdirectory(fuzz)
add_subdirectory(sanitizers)
