# gRPC's health messages, and the generated classes of the three services, which rpc/raw_service.h
# registers. None of this code is on a request's path.
set(generated ${CMAKE_CURRENT_BINARY_DIR}/generated)
set(stubs grpc/health/v1/health.pb grpc/health/v1/health.grpc.pb fanfold/v1/rounds.grpc.pb
          fanfold/v1/runtime.grpc.pb)
list(TRANSFORM stubs PREPEND ${generated}/)
list(TRANSFORM stubs APPEND .cc OUTPUT_VARIABLE stub_sources)
list(TRANSFORM stubs APPEND .h OUTPUT_VARIABLE stub_headers)
set(protos ${PROJECT_SOURCE_DIR}/proto)
set(health ${CMAKE_CURRENT_SOURCE_DIR}/rpc)
file(MAKE_DIRECTORY ${generated})
add_custom_command(OUTPUT ${stub_sources} ${stub_headers}
  COMMAND protobuf::protoc -I ${health} --cpp_out ${generated} grpc/health/v1/health.proto
  COMMAND protobuf::protoc -I ${health} -I ${protos} --grpc_out ${generated}
          --plugin=protoc-gen-grpc=$<TARGET_FILE:gRPC::grpc_cpp_plugin>
          grpc/health/v1/health.proto fanfold/v1/rounds.proto fanfold/v1/runtime.proto
  DEPENDS ${health}/grpc/health/v1/health.proto
          ${protos}/fanfold/v1/rounds.proto ${protos}/fanfold/v1/runtime.proto)
fanfold_library(fanfold_stubs SOURCES ${stub_sources} ${stub_headers}
  PUBLIC fanfold_proto gRPC::grpc++)
target_include_directories(fanfold_stubs SYSTEM PUBLIC ${generated})
target_compile_options(fanfold_stubs PRIVATE -O0)

# The parts that requests and rounds both use.
fanfold_library(fanfold_services
  SOURCES metrics/metrics.cc scheduler/compile_queue.cc scheduler/scheduler.cc
          security/tls.cc security/tokens.cc
          store/checkpoint_file.cc store/checkpointer.cc store/resident_memory.cc
          store/spill_file.cc store/step_files.cc store/store.cc
  PUBLIC fanfold_core absl::flat_hash_map
  PRIVATE fanfold_safetensors OpenSSL::Crypto prometheus-cpp::pull spdlog::spdlog)

# Clients' shared memory. It is a library of its own so that requests do not depend on rounds.
fanfold_library(fanfold_regions
  SOURCES transport/regions.cc transport/shm_pipe.cc
  PUBLIC fanfold_services)

fanfold_library(fanfold_runtime
  SOURCES runtime/inbox.cc runtime/kept_programs.cc runtime/placement.cc runtime/reply_size.cc
          runtime/request.cc runtime/run_request.cc runtime/runtime.cc runtime/store_requests.cc
          runtime/tensor_input.cc
  PUBLIC fanfold_compiler fanfold_regions fanfold_services)

fanfold_library(fanfold_rounds
  SOURCES rounds/jobs.cc rounds/threads.cc
          rounds/core/arithmetic.cc rounds/core/contribution.cc rounds/core/job.cc
          rounds/collectives/all_gather.cc rounds/collectives/barrier.cc
          rounds/collectives/broadcast.cc rounds/collectives/collective.cc
          rounds/collectives/moves.cc rounds/collectives/reductions.cc
          rounds/collectives/slice_router.cc
          rounds/strict/matcher.cc rounds/strict/roster.cc
          rounds/strict/strict_job.cc rounds/strict/strict_round.cc
          rounds/elastic/elastic_calls.cc rounds/elastic/elastic_job.cc
          rounds/elastic/elastic_members.cc rounds/elastic/elastic_round.cc
          rounds/elastic/held_contribution.cc rounds/elastic/job_history.cc
          rounds/elastic/median.cc rounds/elastic/merger.cc rounds/elastic/upload.cc
          rounds/weights/finite.cc rounds/weights/footprint.cc rounds/weights/fragments.cc
          rounds/weights/names.cc rounds/weights/ties.cc rounds/weights/update.cc
          rounds/weights/weights.cc rounds/weights/weights_access.cc
  PUBLIC fanfold_compiler fanfold_services
  PRIVATE fanfold_cpu absl::hash spdlog::spdlog TBB::tbb)
set_target_properties(fanfold_rounds PROPERTIES UNITY_BUILD_BATCH_SIZE 0)

fanfold_library(fanfold_transport
  SOURCES transport/chunk_reader.cc transport/elastic_pipes.cc transport/lane_transport.cc
          transport/mixed_source.cc
          transport/pipe_transport.cc transport/send_policy.cc transport/send_queue.cc
          transport/stream_sink.cc transport/streamed_source.cc
          transport/lanes/lane_server.cc transport/lanes/link_plan.cc
          transport/lanes/stream_lanes.cc
  PUBLIC fanfold_lanes fanfold_regions fanfold_rounds)
set_target_properties(fanfold_transport PROPERTIES UNITY_BUILD_BATCH_SIZE 0)

fanfold_library(fanfold_rpc
  SOURCES rpc/codec/call_codec.cc rpc/codec/contribution_codec.cc rpc/codec/lanes_codec.cc
          rpc/codec/program_codec.cc rpc/codec/reply_codec.cc rpc/codec/rounds_codec.cc
          rpc/codec/tensor_codec.cc rpc/codec/transport_codec.cc
          rpc/address.cc rpc/call_lanes.cc rpc/call_socket.cc rpc/health_session.cc
          rpc/listener.cc rpc/outbox.cc
          rpc/poller.cc rpc/region_listener.cc rpc/rounds_session.cc rpc/rpc_server.cc
          rpc/runtime_session.cc rpc/session.cc rpc/worker_stream.cc
  PUBLIC fanfold_runtime fanfold_transport
  PRIVATE fanfold_stubs fanfold_wire gRPC::grpc++_reflection spdlog::spdlog)
set_target_properties(fanfold_rpc PROPERTIES UNITY_BUILD_BATCH_SIZE 0)

fanfold_library(fanfold_device
  SOURCES device/check.cc device/routing_device.cc device/samples.cc device/self_test.cc
  PUBLIC fanfold_compiler
  PRIVATE absl::str_format)
target_compile_options(fanfold_device PRIVATE -O1)

add_executable(fanfold-server log.cc machine.cc main.cc options.cc)
target_link_libraries(fanfold-server PRIVATE
  fanfold_cpu fanfold_cuda_loader fanfold_device fanfold_rpc fanfold_wire CLI11::CLI11
  nlohmann_json::nlohmann_json OpenSSL::Crypto spdlog::spdlog)
target_compile_options(fanfold-server PRIVATE -O1)
