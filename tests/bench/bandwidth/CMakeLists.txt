add_executable(fanfold-bandwidth bandwidth.cc)
target_link_libraries(fanfold-bandwidth PRIVATE Threads::Threads)
target_compile_options(fanfold-bandwidth PRIVATE -O3)
