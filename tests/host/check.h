// A test program: TEST defines a case, CHECK ends the program if its condition fails, and main runs
// the case that its argument names.
#pragma once

#include <cstdlib>
#include <iostream>
#include <map>
#include <string>

namespace host_test {

inline std::map<std::string, void (*)()> cases;

template <class... Values>
[[noreturn]] void fail(const char* file, int line, const char* text, const Values&... values) {
  std::cerr << file << ":" << line << ": CHECK(" << text << ") failed with";
  ((std::cerr << " " << values), ...);
  std::cerr << "\n";
  std::exit(1);
}

}  // namespace host_test

#define TEST(name)                                                               \
  static void name();                                                            \
  static const bool name##_known = host_test::cases.emplace(#name, name).second; \
  static void name()

// Any further arguments are printed on failure.
#define CHECK(condition, ...)                                                              \
  do {                                                                                     \
    if (!(condition)) {                                                                    \
      host_test::fail(__FILE__, __LINE__,                                                  \
                      #condition __VA_OPT__(", " #__VA_ARGS__) __VA_OPT__(, __VA_ARGS__)); \
    }                                                                                      \
  } while (false)

int main(int, char** arguments) { host_test::cases.at(arguments[1])(); }
