fanfold_test(client_test
  SOURCES connection_test.cc elastic_test.cc future_test.cc program_test.cc run_test.cc
          shared_memory_test.cc store_test.cc strict_failure_test.cc strict_test.cc tensor_test.cc
  LIBRARIES fanfold::client fanfold_test_support)
