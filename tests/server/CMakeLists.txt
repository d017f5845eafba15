fanfold_test(server_test SOURCES compile_queue_test.cc scheduler_test.cc store_test.cc
  LIBRARIES fanfold_services)
