fanfold_test(server_test SOURCES scheduler_test.cc store_test.cc LIBRARIES fanfold_services)
