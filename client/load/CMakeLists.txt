fanfold_library(fanfold_measure
  SOURCES all_reduce.cc measure.cc named_workloads.cc report.cc saved_program.cc sums.cc
          workload.cc
  PUBLIC fanfold_client fanfold_base
  PRIVATE fanfold_wire)
# Below this, GCC does not vectorize the loops that fill and check buffers.
target_compile_options(fanfold_measure PRIVATE -O3)

add_executable(fanfold-load main.cc)
target_link_libraries(fanfold-load PRIVATE
  fanfold_measure fanfold_formats fanfold_wire CLI11::CLI11 OpenSSL::Crypto)
# Flags take no time to run, and CLI11 takes long to optimize.
target_compile_options(fanfold-load PRIVATE -O1)
