fanfold_test(server_test
  SOURCES compile_queue_test.cc link_plan_test.cc runtime_test.cc scheduler_test.cc store_test.cc
  LIBRARIES fanfold_cpu fanfold_runtime fanfold_transport)

fanfold_library(fanfold_manual_threads SOURCES support/manual_threads.cc PUBLIC fanfold_rounds)
target_compile_options(fanfold_manual_threads PRIVATE -O0)

fanfold_test(rounds_test
  SOURCES rounds/collectives_test.cc rounds/elastic_job_test.cc rounds/slice_test.cc
          rounds/strict_job_test.cc rounds/threads_test.cc
  LIBRARIES fanfold_manual_threads)
