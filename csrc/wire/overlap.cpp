#include "wire/overlap.h"

#include <algorithm>

namespace shmloader {
namespace {

constexpr int kMostSteps = 4096;

// Any multiple of `step` from 0 to `most` times it.
struct Term {
  int64_t step, most;
  int64_t reach_below = 0;  // The largest sum of the terms with smaller steps.
};

// Whether one value of each of the first `count` terms can add up to `sum`.
bool can_sum_to(const Term* terms, size_t count, int64_t sum, int& steps_left) {
  if (count == 0) return sum == 0;
  const Term& term = terms[count - 1];
  for (int64_t times = std::min(term.most, sum / term.step); times >= 0; --times) {
    const int64_t rest = sum - times * term.step;
    if (rest > term.reach_below) break;
    if (--steps_left < 0 || can_sum_to(terms, count - 1, rest, steps_left)) return true;
  }
  return false;
}

}  // namespace

// They overlap if some byte is as far from the start of `a` as a sum of a's strides, and as far
// from the end of `b` as a sum of b's.
bool may_overlap(const Leaf& a, const Leaf& b) {
  thread_local std::vector<Term> terms;
  terms.assign({{1, a.item_size + b.item_size - 2}});
  int64_t distance = b.data - a.data + b.item_size - 1;
  for (const Leaf* leaf : {&a, &b}) {
    for (size_t d = 0; d < leaf->sizes.size(); ++d) {
      if (leaf->strides[d] == 0 || leaf->sizes[d] == 1) continue;
      terms.push_back({leaf->strides[d], leaf->sizes[d] - 1});
      if (leaf == &b) distance += leaf->strides[d] * (leaf->sizes[d] - 1);
    }
  }
  if (distance < 0) return false;
  std::sort(terms.begin(), terms.end(), [](auto& x, auto& y) { return x.step < y.step; });

  // A term that fills the gaps of the next makes one term with it.
  size_t count = 1;
  for (size_t next = 1; next < terms.size(); ++next) {
    Term& last = terms[count - 1];
    const Term term = terms[next];
    if (term.step % last.step == 0 && term.step / last.step <= last.most + 1) {
      last.most += term.most * (term.step / last.step);
    } else {
      terms[count++] = {term.step, term.most, last.reach_below + last.step * last.most};
    }
  }
  int steps_left = kMostSteps;
  return can_sum_to(terms.data(), count, distance, steps_left);
}

}  // namespace shmloader
