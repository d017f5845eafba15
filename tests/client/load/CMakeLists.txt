fanfold_test(histogram_test SOURCES histogram_test.cc)
fanfold_test(sums_test SOURCES sums_test.cc LIBRARIES fanfold_measure)
