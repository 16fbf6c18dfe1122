// vulkan_other_system LOADER: lanewise must find a build of other_loader.cpp by its name, and open
// its device by its rules.
#include <dlfcn.h>
#include <lanewise/device.h>

#include <iostream>

int main(int argc, char** argv) {
  void* const loader = argc == 2 ? dlopen(argv[1], RTLD_NOW) : nullptr;
  if (loader == nullptr) return 2;
  try {
    lanewise::synchronize(lanewise::Device("vulkan:0"));
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n' << lanewise::describe_devices();
    return 1;
  }
  return *static_cast<const int*>(dlsym(loader, "opened_devices")) == 1 ? 0 : 1;
}
