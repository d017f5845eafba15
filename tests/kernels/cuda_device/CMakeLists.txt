# Without the toolkit or a card, the tests that need one are listed as skipped.
if(NOT TARGET fanfold_cuda)
  add_test(NAME cuda_needs_the_toolkit COMMAND sh -c "exit 77")
  set_tests_properties(cuda_needs_the_toolkit PROPERTIES SKIP_RETURN_CODE 77)
  return()
endif()

# One library under the names of three, which LD_LIBRARY_PATH puts in place of the real ones.
set(fake_dir ${PROJECT_BINARY_DIR}/tests/fake-cuda)
configure_file(fake/versions.map.in versions.map @ONLY)
add_library(fanfold_fake_cuda MODULE fake/card.cc fake/cublas.cc fake/driver.cc fake/nvrtc.cc)
target_link_libraries(fanfold_fake_cuda PRIVATE fanfold_host_kernel fanfold_core CUDA::toolkit)
target_compile_options(fanfold_fake_cuda PRIVATE -O1)
target_link_options(fanfold_fake_cuda PRIVATE LINKER:--version-script=${CMAKE_CURRENT_BINARY_DIR}/versions.map)
set_target_properties(fanfold_fake_cuda PROPERTIES
  OUTPUT_NAME cuda SUFFIX .so.1 LIBRARY_OUTPUT_DIRECTORY ${fake_dir})
file(MAKE_DIRECTORY ${fake_dir})
foreach(name cublas nvrtc)
  file(CREATE_LINK libcuda.so.1 ${fake_dir}/lib${name}.so.${CUDAToolkit_VERSION_MAJOR} SYMBOLIC)
endforeach()

add_library(fanfold_old_driver MODULE fake/old_driver.cc)
target_link_libraries(fanfold_old_driver PRIVATE CUDA::toolkit)
set_target_properties(fanfold_old_driver PROPERTIES
  OUTPUT_NAME cuda SUFFIX .so.1 LIBRARY_OUTPUT_DIRECTORY ${fake_dir}/old-driver)

# The fake NVRTC asks only that a library of this name be loaded.
set(builtins libnvrtc-builtins.so.${CUDAToolkit_VERSION_MAJOR}.99)
target_compile_definitions(fanfold_fake_cuda PRIVATE FANFOLD_FAKE_BUILTINS="${builtins}")
add_custom_command(TARGET fanfold_old_driver POST_BUILD
  COMMAND ${CMAKE_COMMAND} -E copy $<TARGET_FILE:fanfold_old_driver> ${fake_dir}/${builtins})
add_dependencies(fanfold_fake_cuda fanfold_old_driver)

fanfold_test(cuda_device_test SOURCES device_test.cc driver_test.cc start_test.cc
  LIBRARIES fanfold_device fanfold_kernel_testing)
add_dependencies(cuda_device_test fanfold_cuda fanfold_fake_cuda)
# With no home there is no cache on disk, so the fake NVRTC sees every compilation.
set(simulated LD_LIBRARY_PATH=${fake_dir} XDG_CACHE_HOME= HOME=)
set_tests_properties(cuda_device_test PROPERTIES ENVIRONMENT "${simulated}")

# The suite, less its tests of the compiler, the CPU and host memory; scripts/gpu-check reads the same
# list. Each new kernel is compiled for the host, so the properties draw a share of their usual cases,
# and two halves run side by side.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS host_only_tests.txt)
file(STRINGS host_only_tests.txt host_only)
list(JOIN host_only : host_only)
set(conformance kernels_test --gtest_filter=-${host_only})
foreach(half 0 1)
  add_test(NAME cuda_conformance_test_${half} COMMAND ${conformance})
  set_tests_properties(cuda_conformance_test_${half} PROPERTIES TIMEOUT 900 ENVIRONMENT
    "${simulated};FANFOLD_TEST_DEVICE=cuda;RC_PARAMS=seed=1 max_success=2;GTEST_TOTAL_SHARDS=2;GTEST_SHARD_INDEX=${half}")
endforeach()

add_test(NAME card_device_test COMMAND cuda_device_test --gtest_filter=Cuda.*)
add_test(NAME card_conformance_test COMMAND ${conformance})
set_tests_properties(card_device_test card_conformance_test PROPERTIES SKIP_RETURN_CODE 77
  TIMEOUT 1800 ENVIRONMENT "FANFOLD_TEST_DEVICE=cuda-or-skip;RC_PARAMS=seed=1 max_success=10")
