#pragma once

#include <cstddef>
#include <functional>

namespace lanewise {

/// A process may load OpenMP at any time. A search that fails allocates, so a warm call makes none.
void look_for_openmp();

/// `get_num_threads`, as of the last search.
int thread_count();

/// Runs `work` on this thread and on up to `helpers` more, and waits for all. Fewer may come, so
/// each takes what work is left. `work` does not throw.
void run_together(int helpers, const std::function<void()>& work);

/// Shares the tasks from 0 to `count` among the threads. Rethrows the lowest one's exception.
void run_tasks(size_t count, const std::function<void(size_t)>& task);

}  // namespace lanewise
