// The one lock for caches and other state that is set up once.
#pragma once

#include <mutex>

namespace lanewise {

/// Held across `fork`, so that a child never inherits a half-made cache or a lock with no owner.
/// Never hold it while running a user's code.
std::recursive_mutex& setup_mutex();

}  // namespace lanewise
