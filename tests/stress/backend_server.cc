// Serves c_api.cc over standard input and output, to remote_library.py. A request is a line, "name
// address size", and for an op or a write that many bytes.
#include <dlfcn.h>

#include <cstdint>
#include <cstdlib>
#include <iostream>
#include <string>
#include <vector>

extern "C" const char* tf_normops_simd_target();

int main() {
  std::cout << tf_normops_simd_target() << std::endl;
  std::string name;
  uintptr_t address;
  size_t size;
  while (std::cin >> name >> address >> size && std::cin.ignore()) {
    char* const data = reinterpret_cast<char*>(address);
    if (name == "allocate") {
      std::cout << reinterpret_cast<uintptr_t>(std::malloc(size)) << '\n';
    } else if (name == "free") {
      std::free(data);
    } else if (name == "write") {
      std::cin.read(data, size);
    } else if (name == "read") {
      std::cout.write(data, size);
    } else {
      std::vector<char> args(size);
      std::cin.read(args.data(), size);
      using Entry = const char* (*)(const void* args, void* stream, void* allocate);
      reinterpret_cast<Entry>(dlsym(RTLD_DEFAULT, name.c_str()))(args.data(), nullptr, nullptr);
    }
    std::cout.flush();
  }
}
