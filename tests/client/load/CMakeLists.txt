fanfold_test(histogram_test SOURCES histogram_test.cc)
