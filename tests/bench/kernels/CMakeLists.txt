add_executable(fanfold-kernel-bench kernel_bench.cc)
target_link_libraries(fanfold-kernel-bench PRIVATE
  fanfold_compiler fanfold_cpu fanfold_cuda_loader benchmark::benchmark nlohmann_json::nlohmann_json)
