#include "object.h"

#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <vector>

namespace stand_in {
namespace {

struct Pool : Object {
  static inline thread_local Pool* innermost = nullptr;

  Pool() { innermost = this; }
  ~Pool() override {
    require(innermost == this, "pools end out of order");
    for (Object* object : objects) object->release();
    innermost = outer;
  }

  Pool* outer = innermost;
  std::vector<Object*> objects;
};

struct Class : Object {
  explicit Class(std::string_view name) : name(name) {}

  Word answer(const Message& message) override {
    if (message == "alloc") return word(name == "NSAutoreleasePool" ? new Pool : instantiate(name));
    if (message == "stringWithCString:encoding:") {
      return word((new Text(message.pointer<char>(0)))->autorelease());
    }
    return Object::answer(message);
  }

  std::string_view name;
};

}  // namespace

void require(bool condition, std::string_view otherwise) {
  if (condition) return;
  std::fprintf(stderr, "Metal stand-in: %s\n", std::string(otherwise).c_str());
  std::abort();
}

Object* Object::retain() {
  ++references_;
  return this;
}

void Object::release() {
  if (--references_ == 0) delete this;
}

Object* Object::autorelease() {
  require(Pool::innermost != nullptr, "an object is autoreleased with no pool in place");
  Pool::innermost->objects.push_back(this);
  return this;
}

Word Object::answer(const Message& message) {
  if (message == "init") return word(this);
  if (message == "retain") return word(retain());
  if (message == "retainCount") return references_;
  require(message == "release", message.selector);
  release();
  return 0;
}

Word Text::answer(const Message& message) {
  if (message == "UTF8String") return word(characters.c_str());
  return message == "localizedDescription" ? word(this) : Object::answer(message);
}

extern "C" {

const char* sel_registerName(const char* name) { return name; }
void* objc_getProtocol(const char* /*name*/) { return nullptr; }

void* objc_lookUpClass(const char* name) {
  static auto& classes = *new std::vector<Class*>;
  return classes.emplace_back(new Class(name));
}

void _Block_object_assign() { require(false, "a block is copied"); }
void _Block_object_dispose() { require(false, "a block is released"); }

struct Stack {
  std::array<Word, 6> words;
};

// Callers cast it to their own type. Four arguments come in registers, and the rest on the stack.
Word objc_msgSend(Object* self, const char* selector, Word a, Word b, Word c, Word d, Stack stack) {
  static std::mutex one_at_a_time;
  if (self == nullptr) return 0;
  const std::scoped_lock lock(one_at_a_time);
  return self->answer({selector, {a, b, c, d}, stack.words.data()});
}
}

}  // namespace stand_in
