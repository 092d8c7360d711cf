// A library for os_calls.cpp to reroute. It is linked as torch's are, with its imports read-only.
#include <unistd.h>

extern "C" int call_getpid() { return getpid(); }
extern "C" decltype(&getppid) address_of_getppid() { return getppid; }
