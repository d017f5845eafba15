// Changing the dtype of elements in the client.

#ifndef FANFOLD_CLIENT_CLI_VALUES_CONVERT_H_
#define FANFOLD_CLIENT_CLI_VALUES_CONVERT_H_

#include <optional>

#include "fanfold/operand.h"

namespace fanfold::cli {

// Floats round to the nearest. Throws Error, with the value and its position, for a value that an
// integer dtype or bool cannot hold exactly, or for a finite one that would become infinite.
Tensor Convert(const Tensor& tensor, DType dtype);
Tensor Convert(const Plain& plain, DType dtype);

// What the server gives plain numbers that stand alone: float32, int64 or bool.
DType DefaultDType(const Plain& plain);

// The integer types that files have and Fanfold lacks.
enum class ForeignInteger { kInt16, kUInt16, kUInt32, kUInt64 };

// A dtype of the same width, to carry the bits until they are widened.
DType StorageDTypeOf(ForeignInteger type);

// To int32 from 16 bits, and otherwise to int64. Throws Error for a value past int64.
Tensor Widen(const Tensor& stored, ForeignInteger type);

// Throws Error if the machine's memory could not hold so many bytes.
void RequireMemoryFor(uint64_t bytes);

}  // namespace fanfold::cli

#endif  // FANFOLD_CLIENT_CLI_VALUES_CONVERT_H_
