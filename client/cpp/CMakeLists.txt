fanfold_library(fanfold_client
  SOURCES address.cc block.cc call.cc client.cc decode.cc elastic.cc encode.cc endpoint.cc error.cc
          job.cc job_link.cc link.cc loop.cc membership.cc memory.cc outbox.cc outputs.cc part.cc
          peer.cc pool.cc program.cc proxy.cc region_socket.cc result.cc round.cc session.cc
          shapes.cc stream.cc strict.cc tensor.cc unary.cc
  PRIVATE fanfold_wire absl::hash Threads::Threads)
target_include_directories(fanfold_client PUBLIC
  $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/base/include>
  $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_compile_features(fanfold_client PUBLIC cxx_std_20)
# In a unity build, one batch parses gRPC's headers once.
set_target_properties(fanfold_client PROPERTIES EXPORT_NAME client UNITY_BUILD_BATCH_SIZE 0)
add_library(fanfold::client ALIAS fanfold_client)
