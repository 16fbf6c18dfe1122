// Errors that say where they arose.
#pragma once

#include "core/text.h"
#include "lanewise/error.h"

namespace lanewise {

/// Runs `read`, and opens the message of its TypeError or ValueError with `prefix`.
template <class Read, class... Parts>
auto naming(const Read& read, const Parts&... prefix) {
  try {
    return read();
  } catch (const TypeError& error) {
    throw TypeError(text(prefix..., error.what()));
  } catch (const ValueError& error) {
    throw ValueError(text(prefix..., error.what()));
  }
}

}  // namespace lanewise
