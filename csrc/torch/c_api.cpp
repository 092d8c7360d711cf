#include "torch/c_api.h"

#include <dlfcn.h>

#include <stdexcept>
#include <string>

namespace shmloader::libtorch {
namespace {

void* library = nullptr;

template <class Function>
void require(Function*& pointer, const char* name) {
  pointer = reinterpret_cast<Function*>(find(name));
  if (pointer == nullptr) throw std::runtime_error(std::string("this torch lacks ") + name);
}

}  // namespace

#define SHMLOADER_REQUIRE(name, ...) require(name, #name);

void load(const char* path) {
  library = dlopen(path, RTLD_LAZY | RTLD_NOLOAD);
  if (library == nullptr) throw std::runtime_error(std::string(path) + " is not loaded");
  SHMLOADER_IN_EVERY_TORCH(SHMLOADER_REQUIRE)
}

void load_stable_abi() { SHMLOADER_IN_STABLE_ABI(SHMLOADER_REQUIRE) }

void* find(const char* name) {
  void* global = dlsym(RTLD_DEFAULT, name);
  return global ? global : dlsym(library, name);
}

}  // namespace shmloader::libtorch
