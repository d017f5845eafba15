# A user's project, which builds the client from the git repository at FANFOLD_URL. It is copied out
# of the checkout, together with client/examples/backward.cc.
cmake_minimum_required(VERSION 3.25)
project(fetched LANGUAGES CXX)

include(FetchContent)
FetchContent_Declare(fanfold GIT_REPOSITORY ${FANFOLD_URL} GIT_TAG origin/HEAD)
FetchContent_MakeAvailable(fanfold)

add_executable(backward backward.cc)
target_link_libraries(backward PRIVATE fanfold::client)
