set(script ${CMAKE_CURRENT_BINARY_DIR}/script.pb)
add_custom_command(OUTPUT ${script}.cc ${script}.h
  COMMAND protobuf::protoc -I ${PROJECT_SOURCE_DIR}/proto -I ${CMAKE_CURRENT_SOURCE_DIR}
          --cpp_out . script.proto
  DEPENDS script.proto)
# For scripts/lint, which needs the header and none of the libraries.
add_custom_target(fanfold_fuzz_script DEPENDS ${script}.h)
set_source_files_properties(${script}.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

fanfold_library(fanfold_fuzz_targets
  SOURCES calls.cc checkpoint_target.cc compiler_target.cc compression_target.cc
          file_target.cc mutate.cc npy_target.cc
          peer.cc programs.cc request_target.cc rig.cc rounds_peer.cc runtime_peer.cc scripts.cc
          lane_target.cc stream_target.cc ${script}.cc ${script}.h
  PRIVATE fanfold_cpu fanfold_formats fanfold_manual_threads fanfold_rpc fanfold_wire
          nlohmann_json::nlohmann_json ZLIB::ZLIB)
target_include_directories(fanfold_fuzz_targets SYSTEM PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
add_dependencies(fanfold_fuzz_targets fanfold_fuzz_script)
target_compile_options(fanfold_fuzz_targets PRIVATE -O0)

fanfold_test(fuzz_test SOURCES replay_test.cc LIBRARIES fanfold_fuzz_targets)
target_compile_definitions(fuzz_test PRIVATE FANFOLD_KEPT_DIR="${CMAKE_CURRENT_SOURCE_DIR}/kept")

if(FANFOLD_FUZZER)
  add_executable(fanfold-fuzz main.cc)
  target_link_libraries(fanfold-fuzz PRIVATE fanfold_fuzz_targets)
  target_link_options(fanfold-fuzz PRIVATE -fsanitize=fuzzer)
endif()
