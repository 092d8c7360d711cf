// Reroutes the calls that one loaded library makes to a function of another.
#pragma once

namespace shmloader {

// From now on, the library whose file is `library_name` calls `replacement` for `name`. No
// other library is affected. Returns false if it does not import that name, or is not 64-bit ELF.
bool reroute_import(const char* library_name, const char* name, void* replacement);

}  // namespace shmloader
