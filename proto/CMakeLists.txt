set(generated_dir ${CMAKE_CURRENT_BINARY_DIR}/generated)
file(MAKE_DIRECTORY ${generated_dir})

# Only the messages are compiled. Both ends move raw byte buffers, so that chunks need no copy, and
# so clients have no use for generated stubs.
foreach(name compression lanes tensor program runtime rounds)
  list(APPEND protos ${CMAKE_CURRENT_SOURCE_DIR}/fanfold/v1/${name}.proto)
  list(APPEND generated ${generated_dir}/fanfold/v1/${name}.pb.cc
                        ${generated_dir}/fanfold/v1/${name}.pb.h)
endforeach()
add_custom_command(OUTPUT ${generated}
  COMMAND protobuf::protoc -I ${CMAKE_CURRENT_SOURCE_DIR} --cpp_out ${generated_dir} ${protos}
  DEPENDS ${protos})

fanfold_library(fanfold_proto SOURCES ${generated} PUBLIC protobuf::libprotobuf)
target_include_directories(fanfold_proto SYSTEM PUBLIC $<BUILD_INTERFACE:${generated_dir}>)
set_target_properties(fanfold_proto PROPERTIES UNITY_BUILD OFF)

fanfold_library(fanfold_wire
  SOURCES wire/chunks.cc wire/frame.cc wire/transport.cc
  PUBLIC fanfold_base fanfold_proto gRPC::grpc++)
