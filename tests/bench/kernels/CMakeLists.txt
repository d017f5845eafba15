add_executable(fanfold-kernel-bench kernel_bench.cc)
target_link_libraries(fanfold-kernel-bench PRIVATE
  fanfold_compiler fanfold_cpu fanfold_cuda_loader benchmark::benchmark hwy::hwy
  nlohmann_json::nlohmann_json)

add_executable(fanfold-call-bench call_bench.cc)
target_link_libraries(fanfold-call-bench PRIVATE
  fanfold_client fanfold_base nlohmann_json::nlohmann_json)
target_compile_options(fanfold-call-bench PRIVATE -O0)
