fanfold_test(wire_test SOURCES wire_test.cc LIBRARIES fanfold_wire)
