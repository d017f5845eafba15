# The references do most of these tests' work, so unlike the tests they are optimized.
fanfold_library(fanfold_kernel_testing
  SOURCES support/array.cc support/device.cc support/property.cc support/request.cc support/run.cc
          reference/elementwise_models.cc reference/layout_models.cc reference/model.cc
          reference/reduction_models.cc reference/row_models.cc
          reference/shape_models.cc reference/training_models.cc reference/update_models.cc
  PUBLIC fanfold_compiler fanfold_cuda_loader
  PRIVATE fanfold_cpu hwy::hwy rapidcheck GTest::gtest)
target_compile_options(fanfold_kernel_testing PRIVATE -O1)

fanfold_test(kernels_test
  SOURCES compiler/compile_poll_test.cc compiler/errors_test.cc compiler/long_programs_test.cc
          compiler/memory_test.cc compiler/update_order_test.cc
          compiler/passes_test.cc compiler/plan_cache_test.cc compiler/random_programs_test.cc
          compiler/in_place_test.cc compiler/row_kernels_test.cc
          core/buffer_pool_test.cc device/chains_test.cc device/layouts_test.cc
          device/instruction_sets_test.cc device/long_work_test.cc device/repeatable_test.cc
          ops/indices_test.cc ops/optimizer_state_test.cc ops/tails_test.cc
          ops/floats_test.cc ops/gradient_rules_test.cc ops/integers_test.cc ops/known_faults_test.cc
          ops/reference_test.cc ops/tensorflow_shapes_test.cc
  LIBRARIES fanfold_kernel_testing hwy::hwy)

add_executable(fanfold-op-list ops/op_list.cc)
target_link_libraries(fanfold-op-list PRIVATE fanfold_ops)
target_compile_options(fanfold-op-list PRIVATE -O0)
add_test(NAME op_list COMMAND fanfold-op-list --check ${PROJECT_SOURCE_DIR}/docs/ops.md)

add_subdirectory(cuda)
add_subdirectory(cuda_device)
