find_package(ZLIB REQUIRED)

add_executable(fanfold-example-backward backward.cc)
target_link_libraries(fanfold-example-backward PRIVATE fanfold::client)

add_executable(fanfold-example-train train.cc)
target_link_libraries(fanfold-example-train PRIVATE fanfold::client ZLIB::ZLIB)
