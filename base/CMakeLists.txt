set(compression_sources compression/codec.cc compression/reduce.cc compression/tile_loops.cc)
# These flags let the loops and their selects vectorize; unlike fast-math they change no value.
set_source_files_properties(${compression_sources} PROPERTIES
  SKIP_UNITY_BUILD_INCLUSION ON COMPILE_OPTIONS "-O3;-fno-trapping-math")

fanfold_library(fanfold_base
  SOURCES chunk_receiver.cc copy.cc fragments.cc huge_pages.cc parts.cc refusal.cc secrets.cc
          shape.cc status.cc units.cc ${compression_sources}
  PUBLIC absl::cord absl::status absl::statusor absl::strings absl::str_format absl::time)
target_include_directories(fanfold_base PUBLIC
  $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>
  $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)

add_subdirectory(lanes)

# The client library needs neither it nor its dependencies.
if(FANFOLD_BUILD_TOOLS OR FANFOLD_BUILD_SERVER)
  add_subdirectory(safetensors)
endif()
