#include "core/huge_pages.h"

#include <sys/mman.h>

#include <cstdint>

namespace lanewise {

void prefer_huge_pages([[maybe_unused]] void* memory, [[maybe_unused]] size_t bytes) {
#ifdef MADV_HUGEPAGE
  // From this size on, glibc maps a block by itself, so the advice ends with the block.
  constexpr size_t kLeastBytes = size_t{32} << 20;
  constexpr uintptr_t kPage = uintptr_t{2} << 20;
  if (bytes < kLeastBytes) return;
  const size_t before = -reinterpret_cast<uintptr_t>(memory) % kPage;
  madvise(static_cast<std::byte*>(memory) + before, (bytes - before) / kPage * kPage,
          MADV_HUGEPAGE);
#endif
}

}  // namespace lanewise
