fanfold_library(fanfold_test_support SOURCES server_process.cc PUBLIC Threads::Threads)
target_compile_options(fanfold_test_support PRIVATE -O0)
