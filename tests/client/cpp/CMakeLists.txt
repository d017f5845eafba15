fanfold_test(client_test
  SOURCES connection_test.cc future_test.cc program_test.cc run_test.cc shared_memory_test.cc
          store_test.cc tensor_test.cc
  LIBRARIES fanfold::client fanfold_test_support)
