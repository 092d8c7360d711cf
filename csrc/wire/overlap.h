// Whether two strided views of one memory have a byte in common.
#pragma once

#include "wire/layout.h"

namespace shmloader {

// Exact for slices of a table or an image, in a time that does not depend on their size. For
// strides that would need a long search, it answers true. Strides must not be negative.
bool may_overlap(const Leaf& a, const Leaf& b);

}  // namespace shmloader
