#pragma once

#include <cstddef>

namespace lanewise {

/// For new host memory that is about to be written in full. With small pages, the faults of a
/// large result take as long as most kernels do.
void prefer_huge_pages(void* memory, size_t bytes);

}  // namespace lanewise
