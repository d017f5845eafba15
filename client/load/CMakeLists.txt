fanfold_library(fanfold_measure
  SOURCES all_reduce.cc measure.cc named.cc report.cc workload.cc
  PUBLIC fanfold_client fanfold_base)

add_executable(fanfold-load main.cc)
target_link_libraries(fanfold-load PRIVATE fanfold_measure fanfold_formats fanfold_wire CLI11::CLI11)
# Flags take no time to run, and CLI11 takes long to optimize.
target_compile_options(fanfold-load PRIVATE -O1)
