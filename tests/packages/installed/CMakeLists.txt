# A user's project, which takes the client from an installed package. It is copied out of the
# checkout, together with client/examples/backward.cc.
cmake_minimum_required(VERSION 3.25)
project(installed LANGUAGES CXX)

find_package(fanfold 0.1 REQUIRED)

add_executable(backward backward.cc)
target_link_libraries(backward PRIVATE fanfold::client)
