// Checks layouts, the overlap test and parcels against a byte-by-byte model.
#include <unistd.h>

#include <random>
#include <set>

#include "require.h"
#include "wire/overlap.h"
#include "wire/parcel.h"

namespace {

using namespace shmloader;

std::minstd_rand generator(1);

int64_t between(int64_t least, int64_t most) {
  return std::uniform_int_distribution<int64_t>(least, most)(generator);
}

// The address of each byte, in the order of the elements.
std::vector<const char*> addresses(const Leaf& leaf) {
  std::vector<const char*> found;
  for (uint64_t element = 0; element < leaf.element_count(); ++element) {
    const char* at = leaf.data;
    auto rest = static_cast<int64_t>(element);
    for (size_t d = leaf.sizes.size(); d-- > 0; rest /= leaf.sizes[d]) {
      at += rest % leaf.sizes[d] * leaf.strides[d];
    }
    for (int64_t byte = 0; byte < leaf.item_size; ++byte) found.push_back(at + byte);
  }
  return found;
}

bool overlap(const Leaf& a, const Leaf& b) {
  const std::vector<const char*> all = addresses(a);
  const std::set<const char*> ours(all.begin(), all.end());
  for (const char* byte : addresses(b)) {
    if (ours.count(byte)) return true;
  }
  return false;
}

// A slice of a table, perhaps transposed, expanded, empty or, if it is an array, reversed.
Leaf random_view(std::vector<char>& memory, const Dims& shape, int64_t item_size) {
  const Leaf::Kind kind = between(0, 3) ? Leaf::kTensor : Leaf::kArray;
  Leaf leaf{kind, 0, item_size, memory.data(), shape, c_strides(shape, item_size), 1};
  for (size_t d = 0; d < shape.size(); ++d) {
    if (between(0, 1)) continue;
    const int64_t start = between(0, shape[d] - 1), step = between(1, 3);
    leaf.data += start * leaf.strides[d];
    leaf.sizes[d] = between(between(0, 30) != 0, (shape[d] - start + step - 1) / step);
    leaf.strides[d] *= between(0, 9) ? step : 0;
    if (kind == Leaf::kArray && leaf.sizes[d] > 0 && between(0, 1)) {
      leaf.data += (leaf.sizes[d] - 1) * leaf.strides[d];
      leaf.strides[d] *= -1;
    }
  }
  if (shape.size() > 1 && between(0, 2) == 0) {
    std::swap(leaf.sizes.front(), leaf.sizes.back());
    std::swap(leaf.strides.front(), leaf.strides.back());
  }
  return leaf;
}

void require_same(const std::vector<Leaf>& sent, const Unpacked& got) {
  REQUIRE(got.leaves.size() == sent.size());
  for (size_t i = 0; i < sent.size(); ++i) {
    REQUIRE(got.leaves[i].sizes == sent[i].sizes);
    const auto before = addresses(sent[i]), after = addresses(got.leaves[i]);
    for (size_t byte = 0; byte < before.size(); ++byte) REQUIRE(*before[byte] == *after[byte]);
    for (size_t j = 0; j < i && sent[i].kind == Leaf::kTensor && !before.empty(); ++j) {
      if (sent[j].kind != Leaf::kTensor || sent[j].element_count() == 0) continue;
      const bool overlapped = overlap(sent[i], sent[j]);
      REQUIRE(may_overlap(sent[i], sent[j]) == overlapped);
      REQUIRE(overlap(got.leaves[i], got.leaves[j]) == overlapped);
    }
  }
}

}  // namespace

void parcels_round_trip() {
  const auto reader = std::make_shared<RingReader>(0);
  const uint64_t attachment = reader->attach(4, nullptr);
  const auto writer = std::make_shared<RingWriter>(SharedFile(Fd(dup(reader->fd()))));
  for (int round = 0; round < 1500; ++round) {
    const int64_t item_size = int64_t{1} << between(0, 4);
    Dims shape(static_cast<size_t>(between(0, 4)));
    for (int64_t& size : shape) size = between(1, 5);
    if (round % 300 == 0) shape = {140000 / 12 / item_size, 12};  // Needs spans, and several parts.
    // Of the exact size, so that the sanitizer sees a read past any view's table.
    std::vector<char> memory(Leaf{Leaf::kTensor, 0, 1, nullptr, shape, {}}.element_count() *
                             static_cast<size_t>(item_size));
    for (char& byte : memory) byte = static_cast<char>(generator());
    std::vector<Leaf> leaves;
    for (int64_t n = between(1, 5); n > 0; --n) {
      leaves.push_back(random_view(memory, shape, item_size));
    }
    const std::string bare = Packer(leaves, nullptr).pack();
    require_same(leaves, Unpacked(bare, nullptr, 0));
    const std::string through_ring = Packer(leaves, writer.get()).pack();
    require_same(leaves, Unpacked(through_ring, reader.get(), attachment));
  }
  reader->close();
}
