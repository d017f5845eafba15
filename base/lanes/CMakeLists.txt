fanfold_library(fanfold_lanes
  SOURCES handshake.cc incoming.cc lane.cc lane_group.cc lane_socket.cc lane_threads.cc outgoing.cc
          round_trip.cc tls_context.cc
  PUBLIC fanfold_base
  PRIVATE absl::synchronization OpenSSL::SSL Threads::Threads)
target_include_directories(fanfold_lanes SYSTEM PRIVATE ${FANFOLD_ASIO_INCLUDE_DIR})
# Asio's fences add nothing to its locks, and ThreadSanitizer cannot follow them.
target_compile_definitions(fanfold_lanes PRIVATE ASIO_DISABLE_FENCED_BLOCK)
# In a unity build, one batch parses Asio's headers once.
set_target_properties(fanfold_lanes PROPERTIES UNITY_BUILD_BATCH_SIZE 0)
set_source_files_properties(round_trip.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
