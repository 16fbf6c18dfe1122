// Objective-C's objects and messages, as far as metal-cpp uses them on x86-64.
#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>
#include <string>
#include <string_view>

namespace stand_in {

using Word = uintptr_t;

struct Message {
  std::string_view selector;
  std::array<Word, 4> words;
  /// Two MTLSize, or a fifth word.
  const Word* on_stack;

  bool operator==(std::string_view name) const { return selector == name; }

  template <class T>
  T* pointer(int index) const {
    return reinterpret_cast<T*>(words.at(index));
  }
};

inline Word word(const void* pointer) { return reinterpret_cast<Word>(pointer); }

/// Ends the process, as Metal's validation layer does.
void require(bool condition, std::string_view otherwise);

class Object {
 public:
  virtual ~Object() = default;
  /// What every object understands.
  virtual Word answer(const Message& message);

  Object* retain();
  void release();
  Object* autorelease();

 private:
  int references_ = 1;
};

/// A strong reference.
template <class T>
class Held {
 public:
  explicit Held(T* object) : object_(object) { object_->retain(); }
  Held(const Held& other) : Held(other.object_) {}
  Held& operator=(const Held&) = delete;
  ~Held() { object_->release(); }

  T* get() const { return object_; }
  T* operator->() const { return object_; }

 private:
  T* object_;
};

/// An NSString, and an NSError with that description.
struct Text : Object {
  explicit Text(std::string characters) : characters(std::move(characters)) {}
  Word answer(const Message& message) override;

  std::string characters;
};

/// A new instance of one of Metal's classes.
Object* instantiate(std::string_view name);

}  // namespace stand_in
