fanfold_test(base_test
  SOURCES compression_test.cc copy_test.cc refusal_test.cc shape_test.cc status_test.cc
          units_test.cc
  LIBRARIES fanfold_base)
