fanfold_library(fanfold_base
  SOURCES chunk_receiver.cc copy.cc refusal.cc secrets.cc shape.cc status.cc units.cc
  PUBLIC absl::cord absl::status absl::statusor absl::strings absl::str_format absl::time)
target_include_directories(fanfold_base PUBLIC
  $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>
  $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)

# The client library needs neither it nor its dependencies.
if(FANFOLD_BUILD_TOOLS OR FANFOLD_BUILD_SERVER)
  add_subdirectory(safetensors)
endif()
