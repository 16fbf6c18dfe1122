#include "lanewise/plan.h"

#include "plan/planner.h"

namespace lanewise {

Plan::Plan() : state_(std::make_unique<State>()) {}
Plan::~Plan() = default;
Plan::Plan(Plan&&) noexcept = default;
Plan& Plan::operator=(Plan&&) noexcept = default;

void Plan::bind(const Kernel& kernel, const Call& call) { state_->bind(kernel, call); }
void Plan::run(Stream stream) { state_->run(stream); }
Device Plan::device() const { return state_->arguments().device(); }
int64_t Plan::elements() const { return state_->elements(); }
bool Plan::writes(size_t parameter) const { return state_->uses().at(parameter).is_written; }
size_t Plan::results() const { return state_->results(); }
bool Plan::is_list(size_t result) const { return state_->is_list(result); }

std::vector<std::string> Plan::emit(std::string_view backend, std::string_view target) const {
  return state_->emit(backend_named(backend), target);
}

}  // namespace lanewise
