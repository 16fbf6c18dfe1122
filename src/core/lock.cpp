#include "core/lock.h"

#include <pthread.h>

#include <memory>

namespace lanewise {

std::recursive_mutex& setup_mutex() {
  static std::recursive_mutex mutex;
  // The child's thread has a new id, so it cannot unlock the mutex, only start a new one.
  [[maybe_unused]] static const int registered = pthread_atfork(
      [] { mutex.lock(); }, [] { mutex.unlock(); }, [] { std::construct_at(&mutex); });
  return mutex;
}

}  // namespace lanewise
