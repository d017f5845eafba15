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

// The dtype that the server gives plain numbers with no typed operand beside them: float32, int64
// or bool.
DType DefaultDType(const Plain& plain);

// The integer types that files have and Fanfold lacks.
enum class ForeignInteger { kInt16, kUInt16, kUInt32, kUInt64 };

// A dtype of the same width, which holds the bits until they are widened.
DType StorageDTypeOf(ForeignInteger type);

// Widens 16-bit integers to int32, and the others to int64. Throws Error for a value past int64.
Tensor Widen(const Tensor& stored, ForeignInteger type);

// Throws Error if the machine's memory could not hold so many bytes.
void RequireMemoryFor(uint64_t bytes);

}  // namespace fanfold::cli

#endif  // FANFOLD_CLIENT_CLI_VALUES_CONVERT_H_
