// hip_compile TARGET < SOURCE > CODE_OBJECT, as the back end does it.
#include <iostream>
#include <string>

#include "backends/hip/api.h"

int main(int count, char** arguments) {
  if (count != 2) return 2;
  std::string source;
  std::getline(std::cin, source, '\0');
  try {
    std::cout << lanewise::hip::compile(source, arguments[1]);
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
