// Lets torch's CPU allocator take its memory from `loans`.
#pragma once

namespace shmloader::tensors {

// Takes effect once, and for good. Where it cannot be done, torch allocates as before.
void let_allocator_borrow();

}  // namespace shmloader::tensors
