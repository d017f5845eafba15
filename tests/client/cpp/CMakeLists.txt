fanfold_test(client_test
  SOURCES compression_test.cc connection_test.cc docs_test.cc elastic_test.cc future_test.cc
          lanes_test.cc pipe_test.cc point_to_point_test.cc program_test.cc run_test.cc
          shared_memory_test.cc store_test.cc strict_failure_test.cc strict_test.cc
          tensor_test.cc view_test.cc
  LIBRARIES fanfold::client fanfold_test_support)

# The parts that do no I/O, with no server.
fanfold_test(member_state_test SOURCES member_state_test.cc LIBRARIES fanfold::client fanfold_wire)

# The tests in tests/rounds drive it.
add_executable(line_worker line_worker.cc)
target_link_libraries(line_worker PRIVATE fanfold::client nlohmann_json::nlohmann_json)
target_compile_options(line_worker PRIVATE -O0)

# A program of its own, since it changes the environment.
fanfold_test(proxy_test SOURCES proxy_test.cc LIBRARIES fanfold::client nlohmann_json::nlohmann_json)
target_compile_definitions(proxy_test PRIVATE
  FANFOLD_TARGET_CASES="${PROJECT_SOURCE_DIR}/tests/client/targets.json")

# Each C++ block of the page becomes HEADING.inc, for docs_test.cc to run. Its addresses and paths
# become variables.
set(page ${PROJECT_SOURCE_DIR}/docs/cpp-client.md)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${page})
file(READ ${page} rest)
string(REGEX REPLACE "\"[a-z0-9.]+:50051\"" "target" rest "${rest}")
string(REPLACE "\"ca.pem\"" "ca_file" rest "${rest}")
set(samples 0)
while("${rest}" MATCHES "```cpp\n([^`]*)```(.*)")
  set(code "${CMAKE_MATCH_1}")
  set(after "${CMAKE_MATCH_2}")
  string(FIND "${rest}" "```cpp" start)
  string(SUBSTRING "${rest}" 0 ${start} before)
  string(REGEX REPLACE ".*\n#+ ([^\n]+)\n.*" "\\1" heading "\n${before}")
  string(MAKE_C_IDENTIFIER "${heading}" name)
  string(TOLOWER ${name} name)
  file(GENERATE OUTPUT samples/${name}.inc CONTENT "${code}")
  math(EXPR samples "${samples} + 1")
  set(rest "${after}")
endwhile()
target_include_directories(client_test PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
target_compile_definitions(client_test PRIVATE FANFOLD_DOC_SAMPLES=${samples})
