fanfold_test(base_test SOURCES shape_test.cc status_test.cc units_test.cc LIBRARIES fanfold_base)
