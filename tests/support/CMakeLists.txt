fanfold_library(fanfold_test_support SOURCES server_process.cc PUBLIC Threads::Threads)
target_compile_options(fanfold_test_support PRIVATE -O0)

# An object, since nothing refers to it.
add_library(fanfold_test_settings OBJECT settings.cc)
target_link_libraries(fanfold_test_settings PUBLIC fanfold_base absl::synchronization)
