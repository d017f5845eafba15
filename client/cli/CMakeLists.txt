fanfold_library(fanfold_formats
  SOURCES connection.cc inputs.cc outputs.cc
          formats/cell.cc formats/formats.cc formats/json.cc formats/npy.cc formats/npz.cc
          formats/safetensors.cc formats/table.cc
          values/convert.cc values/literal.cc
  PUBLIC fanfold_client fanfold_base
  PRIVATE fanfold_safetensors fanfold_zip nlohmann_json::nlohmann_json)

foreach(type html css js)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS dashboard/page.${type})
  file(READ dashboard/page.${type} page_${type})
endforeach()
configure_file(dashboard/page.cc.in page.cc @ONLY)

set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/docs/ops.md)
file(READ ${PROJECT_SOURCE_DIR}/docs/ops.md ops_page)
configure_file(ops_page.cc.in ops_page.cc @ONLY)

add_executable(fanfold_cli
  help.cc main.cc progress.cc server_commands.cc tensor_commands.cc
  ${CMAKE_CURRENT_BINARY_DIR}/ops_page.cc
  jobs/describe.cc jobs/export.cc jobs/job_commands.cc jobs/survey.cc
  dashboard/dashboard.cc ${CMAKE_CURRENT_BINARY_DIR}/page.cc)
target_link_libraries(fanfold_cli PRIVATE
  fanfold_formats fanfold_wire civetweb::civetweb CLI11::CLI11 nlohmann_json::nlohmann_json
  OpenSSL::Crypto)
# Flags and reports take no time to run, and CLI11 takes long to optimize.
target_compile_options(fanfold_cli PRIVATE -O0)
set_target_properties(fanfold_cli PROPERTIES OUTPUT_NAME fanfold)
