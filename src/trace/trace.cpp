// A trace's arguments and effects.
#include "trace/trace.h"

#include <algorithm>
#include <atomic>
#include <utility>

#include "ir/convert.h"
#include "ir/machine_type.h"

namespace lanewise {
namespace {

using Form = ArgumentType::Form;

thread_local Trace* current_trace = nullptr;
std::atomic<uint32_t> traces_begun = 0;

const ArgumentType& writable_parameter(Value parameter, std::string_view function) {
  parameter.node();
  const Trace& trace = Trace::current();
  if (parameter.parameter() < 0) {
    fail<TypeError>(function, " writes to a parameter of the kernel, but got a computed value");
  }
  const ArgumentType& type = trace.types[parameter.parameter()];
  if (type.form < Form::Scalar) {
    fail<TypeError>(trace.label(parameter.parameter()), " is a number, but must be a tensor");
  }
  return type;
}

}  // namespace

Trace::Trace(std::string kernel, const Signature& signature, Label label)
    : kernel(std::move(kernel)),
      signature(signature),
      types(signature.types),
      label(std::move(label)),
      serial(++traces_begun),
      outer_(std::exchange(current_trace, this)) {}

Trace::~Trace() { current_trace = outer_; }

Trace& Trace::current() {
  if (current_trace == nullptr) throw ValueError("a traced value was used outside its kernel");
  return *current_trace;
}

Id Trace::stored(int slot, Extents block) {
  const ArgumentType& type = types[slot];
  if (block == Extents() && (type.repeats & 1) != 0) {
    block = Extents::row();
    // One that repeats down the rows too must not cut a square's value into runs. The whole
    // axis would make it a column's value, so it takes the most that a square can.
    if (has_squares && (type.repeats & 2) != 0) block.height = Extents::kLargestBlock;
  }
  const Scope scope = type.form == Form::Number    ? Scope::host(type.per_item)
                      : type.form >= Form::ZeroDim ? Scope::group(block)
                      : type.per_item              ? Scope::item()
                                                   : Scope::call();
  return graph.add({.op = Op::Argument,
                    .type = memory_type(type.dtype),
                    .imm = static_cast<uint64_t>(slot),
                    .scope = scope,
                    .width = Domain(scope, width_of(slot)).width});
}

int64_t Trace::width_of(int slot) const {
  if (!blocks.contains(slot)) return types[slot].width;
  const auto own = widths_of_blocks.find(slot);
  return own == widths_of_blocks.end() ? signature.width : own->second;
}

uint64_t Trace::number_of(const Window& window) {
  const uint64_t number = std::ranges::find(windows, window) - windows.begin();
  if (number == windows.size()) windows.push_back(window);
  return number;
}

Value Trace::argument(int slot, Extents block) {
  using Strength = Value::Strength;
  const ArgumentType& type = types[slot];
  if (type.form == Form::Absent) return {kNone, DType::Float32, Strength::Number, slot};
  if (type.form == Form::Constant) {
    return {graph.constant(type.dtype, type.constant), type.dtype, Strength::Number, slot};
  }
  const Strength strength = type.form == Form::Number   ? Strength::Number
                            : type.form == Form::Tensor ? Strength::Tensor
                                                        : Strength::Scalar;
  return {from_memory(graph, stored(slot, block), type.dtype), type.dtype, strength, slot};
}

Id Trace::running() {
  return skip == kNone ? graph.constant(DType::Bool, 1) : graph.add(Op::Not, DType::Bool, skip);
}

void Trace::store(int slot, Value value, DType dtype) {
  if (is_float(value.dtype()) && !is_float(dtype)) {
    fail<TypeError>(label(slot), " has dtype ", dtype, ", but the result is ", value.dtype(),
                    "; that needs an explicit cast");
  }
  const bool is_number = value.strength() == Value::Strength::Number;
  const Id result =
      is_number ? operand(value, {dtype, Value::Strength::Tensor}) : before_rounding(value, dtype);
  // An earlier write to a scalar still stands in a call that is skipped between the two.
  std::erase_if(effects, [&](const Effect& earlier) {
    const bool by_element = !graph[earlier.condition].scope.is_scalar();
    return earlier.slot == slot && (skip == kNone || by_element || earlier.condition == running());
  });
  for (Effect& earlier : effects) {
    if (earlier.slot != slot) continue;
    earlier.condition = graph.add(Op::And, DType::Bool, earlier.condition, skip);
  }
  effects.push_back({slot, to_memory(graph, result, dtype), running()});
}

Value::Value(int node, DType dtype, Strength strength, int parameter)
    : node_(node),
      trace_(Trace::current().serial),
      parameter_(static_cast<int16_t>(parameter)),
      dtype_(dtype),
      strength_(strength) {}

Value::Value(bool constant)
    : Value(current_graph().constant(DType::Bool, constant), DType::Bool, Strength::Number) {}

Value Value::number(double constant) {
  const Id node = current_graph().constant(DType::Float64, to_bits(constant));
  return {node, DType::Float64, Strength::Number};
}

Value Value::number(int64_t constant) {
  return {current_graph().constant(DType::Int64, constant), DType::Int64, Strength::Number};
}

Value Value::number(uint64_t constant) {
  if (std::in_range<int64_t>(constant)) return number(static_cast<int64_t>(constant));
  return {current_graph().constant(DType::UInt64, constant), DType::UInt64, Strength::Number};
}

int Value::node() const {
  if (!present()) {
    const bool is_named = parameter_ >= 0 && trace_ == Trace::current().serial;
    fail<TypeError>(
        is_named ? Trace::current().label(parameter_) : "an argument that the kernel needs",
        " is missing");
  }
  if (trace_ != Trace::current().serial) fail<ValueError>("a value of another trace was used");
  return node_;
}

std::optional<int64_t> Value::constant() const {
  if (is_float(dtype_) || current_graph()[node()].op != Op::Constant) return {};
  const Id wide = convert(current_graph(), node(), DType::Int64);
  return static_cast<int64_t>(current_graph()[wide].imm);
}

Value::operator bool() const {
  if (!present()) return false;
  const Node& truth = current_graph()[convert(current_graph(), node(), DType::Bool)];
  if (truth.op != Op::Constant) {
    fail<TypeError>(
        "a traced value cannot steer an `if`, since the body runs once for all "
        "elements; use where(condition, a, b)");
  }
  return truth.imm != 0;
}

DType accumulator() { return Trace::current().signature.accumulator; }

Value value_of(Id node) {
  Graph& graph = current_graph();
  const DType type = compute_type(graph[node].type);
  return {convert(graph, node, type), type, Value::Strength::Tensor};
}

Value detach(Value x) {
  const Id node = x.node();
  if (!is_float(x.dtype())) return x;
  Graph& graph = current_graph();
  const DType type = graph[node].type;
  const Id one = convert(graph, Value(1.0).node(), type);
  return Promoted(x).holding(graph.add({Op::Mul, type, {node, one, kNone}, kDetached}));
}

Value as_bits_of(Value x, Value bits) {
  Trace::current().reinterpreted.emplace_back(x.node(), bits.node());
  return bits;
}

void assign(Value parameter, Value value) {
  const ArgumentType& type = writable_parameter(parameter, "assign");
  Trace::current().store(parameter.parameter(), value, type.dtype);
}

void raise_if(Value condition, Value flag) {
  const ArgumentType& type = writable_parameter(flag, "raise_if");
  Trace& trace = Trace::current();
  if (type.form != Form::Scalar) {
    fail<TypeError>(trace.label(flag.parameter()), " is a flag, so it must be a scalar parameter");
  }
  if (type.dtype != DType::Float32 && type.dtype != DType::Int32 && type.dtype != DType::Bool) {
    refuse_dtype(flag, "a flag must be float32, int32 or bool");
  }
  Graph& graph = trace.graph;
  const Id one = to_memory(graph, graph.constant(DType::Bool, 1), type.dtype);
  const Id holds = convert(graph, condition.node(), DType::Bool);
  const Id raised = graph.add(Op::And, DType::Bool, holds, trace.running());
  // Elements are skipped all together, so theirs needs no test.
  const bool by_element = !graph[holds].scope.is_scalar();
  trace.effects.push_back({flag.parameter(), one, by_element ? holds : raised, true});
}

void skip_if(Value condition) {
  Trace& trace = Trace::current();
  Graph& graph = trace.graph;
  const Id holds = convert(graph, condition.node(), DType::Bool);
  if (graph.is_constant(holds, 0)) return;
  const auto needs_elements = [&](Id id) {
    return !graph[id].scope.is_scalar() || graph[id].depth > 0;
  };
  if (needs_elements(holds)) {
    fail<ValueError>("skip_if takes a scalar; to keep some elements as they are, use where");
  }
  const auto touches_elements = [&](const Effect& effect) {
    return trace.types[effect.slot].form != Form::Scalar || needs_elements(effect.value) ||
           needs_elements(effect.condition);
  };
  if (std::any_of(trace.effects.begin(), trace.effects.end(), touches_elements)) {
    fail<ValueError>("skip_if must come before any element is written or reduced");
  }
  trace.skip = trace.skip == kNone ? holds : graph.add(Op::Or, DType::Bool, trace.skip, holds);
}

void require(Value condition, Value subject, std::string_view need) {
  Trace& trace = Trace::current();
  const Id holds = convert(trace.graph, condition.node(), DType::Bool);
  const Scope scope = finer(trace.graph[holds].scope, trace.graph[subject.node()].scope);
  if (scope.level > Level::Host || trace.graph.is_constant(holds, 1)) return;
  trace.requirements.push_back({holds, subject.node(), subject.parameter(), std::string(need)});
}

void refuse_dtype(Value subject, std::string_view need) {
  const int parameter = subject.parameter();
  const std::string who = parameter < 0 ? "a value" : Trace::current().label(parameter);
  subject.node();  // refuses one that is missing
  if (subject.strength() == Value::Strength::Number) {
    fail<TypeError>(who, " is a number of type ", subject.dtype(), ", but ", need);
  }
  fail<TypeError>(who, " has dtype ", subject.dtype(), ", but ", need);
}

}  // namespace lanewise
