#pragma once

#include <functional>

namespace lanewise::cpu {

/// Runs `work` on this thread and on up to `helpers` more, and waits for all. Fewer may come, so
/// each takes what work is left. `work` does not throw.
void run_together(int helpers, const std::function<void()>& work);

}  // namespace lanewise::cpu
