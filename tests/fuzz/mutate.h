// Changes to protocol messages that leave them well formed, and often valid.

#ifndef FANFOLD_TESTS_FUZZ_MUTATE_H_
#define FANFOLD_TESTS_FUZZ_MUTATE_H_

#include <google/protobuf/message.h>

#include "tests/fuzz/target.h"

namespace fanfold::fuzz {

// Stands for the token of the one region that the server has, and is as long as a token.
inline constexpr std::string_view kRegionToken = "the region token";

// Changes one field somewhere in `message`, or copies a part of `other` into it.
void MutateMessage(google::protobuf::Message& message, google::protobuf::Message& other,
                   Dice& dice);

// Protobuf's text format, in which a failing input can be read and edited.
std::string ToText(const google::protobuf::Message& message);
bool FromText(std::string_view text, google::protobuf::Message& message);

template <typename Message>
void MutateText(std::string& input, std::string_view other, Dice& dice) {
  Message message, donor;
  FromText(input, message);
  FromText(other, donor);
  MutateMessage(message, donor, dice);
  input = ToText(message);
}

}  // namespace fanfold::fuzz

#endif  // FANFOLD_TESTS_FUZZ_MUTATE_H_
