add_executable(fanfold-bare-grpc bare_grpc.cc)
target_link_libraries(fanfold-bare-grpc PRIVATE fanfold_wire absl::synchronization)
