fanfold_library(fanfold_client
  SOURCES error.cc
          api/client.cc api/job.cc api/print.cc api/program.cc api/result.cc api/shapes.cc
          api/tensor.cc api/unary.cc
          rounds/elastic_state.cc rounds/fragment_members.cc rounds/job_member.cc
          rounds/job_stream.cc rounds/member_state.cc rounds/parted_call.cc rounds/pipe_copier.cc
          rounds/remainders.cc rounds/round.cc rounds/server_shard.cc rounds/shard_queue.cc
          rounds/stream_pipes.cc rounds/strict_state.cc
          calls/call.cc calls/call_queue.cc calls/call_stream.cc calls/codec.cc calls/decode.cc
          calls/dispatcher.cc calls/encode.cc calls/endpoint.cc calls/graph.cc
          calls/kept_programs.cc calls/outputs.cc calls/utf8.cc
          memory/memory.cc memory/pool.cc memory/region.cc
          transport/address.cc transport/bidi_call.cc transport/call_socket.cc
          transport/channel_factory.cc
          transport/download.cc transport/event_loop.cc transport/lane_upload.cc transport/proxy.cc
          transport/region_socket.cc transport/shm_pipe.cc transport/stream_lanes.cc
          transport/upload.cc
  PRIVATE fanfold_lanes fanfold_wire absl::hash absl::synchronization Threads::Threads)
target_include_directories(fanfold_client PUBLIC
  $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/base/include>
  $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_compile_features(fanfold_client PUBLIC cxx_std_20)
# In a unity build, one batch parses gRPC's headers once.
set_target_properties(fanfold_client PROPERTIES EXPORT_NAME client UNITY_BUILD_BATCH_SIZE 0)
add_library(fanfold::client ALIAS fanfold_client)
