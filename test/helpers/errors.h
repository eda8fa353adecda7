#pragma once

#include <cleave/error.h>
#include <gtest/gtest.h>

#include <initializer_list>
#include <string_view>

namespace cleave::test {

/// Succeeds if `work` throws an `Exception` whose message holds each of `parts`.
template <class Exception = Error, class Work>
testing::AssertionResult fails_with(const Work& work, std::initializer_list<std::string_view> parts) {
  try {
    work();
  } catch (const Exception& error) {
    for (const std::string_view part : parts) {
      if (std::string_view(error.what()).find(part) == std::string_view::npos) {
        return testing::AssertionFailure() << "'" << part << "' is not in: " << error.what();
      }
    }
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure() << "nothing was thrown";
}

}  // namespace cleave::test
