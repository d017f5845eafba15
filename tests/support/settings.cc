// What every test program sets for its process.

#include "base/deadlock_detection.h"
