// Several vector registers that act as one wider one.
//
// Each operation is done on all of them before the next begins. AdamW is one long chain through a
// root and a division, and a processor that is given one register at a time mostly waits for it.
#pragma once

#include "../engine/op.h"

namespace corehooks {
namespace {

template <class Register, int Count>
struct Registers {
  Register at[Count];
};

#define COREHOOKS_FOR_EACH_REGISTER(expression)       \
  int i = 0;                                          \
  Registers<decltype(expression), Count> result;      \
  for (; i < Count; ++i) result.at[i] = (expression); \
  return result

// Either side may also be a plain number.
#define COREHOOKS_OPERATOR(op)                                                             \
  template <class R, int Count>                                                            \
  COREHOOKS_INLINE auto operator op(Registers<R, Count> left, Registers<R, Count> right) { \
    COREHOOKS_FOR_EACH_REGISTER(left.at[i] op right.at[i]);                                \
  }                                                                                        \
  template <class R, int Count, class Number>                                              \
  COREHOOKS_INLINE auto operator op(Registers<R, Count> left, Number right) {              \
    COREHOOKS_FOR_EACH_REGISTER(left.at[i] op right);                                      \
  }                                                                                        \
  template <class R, int Count, class Number>                                              \
  COREHOOKS_INLINE auto operator op(Number left, Registers<R, Count> right) {              \
    COREHOOKS_FOR_EACH_REGISTER(left op right.at[i]);                                      \
  }

COREHOOKS_OPERATOR(+)
COREHOOKS_OPERATOR(-)
COREHOOKS_OPERATOR(*)
COREHOOKS_OPERATOR(/)
COREHOOKS_OPERATOR(&)
COREHOOKS_OPERATOR(^)
COREHOOKS_OPERATOR(>>)
COREHOOKS_OPERATOR(<)
COREHOOKS_OPERATOR(==)
#undef COREHOOKS_OPERATOR

template <class Mask, class R, int Count>
COREHOOKS_INLINE auto where(Registers<Mask, Count> condition, Registers<R, Count> if_true,
                            Registers<R, Count> if_false) {
  COREHOOKS_FOR_EACH_REGISTER(condition.at[i] ? R(if_true.at[i]) : R(if_false.at[i]));
}

// Choosing between whole structs would take them through memory.
template <class R, int Count>
COREHOOKS_INLINE auto either(bool condition, Registers<R, Count> if_true,
                             Registers<R, Count> if_false) {
  COREHOOKS_FOR_EACH_REGISTER(condition ? R(if_true.at[i]) : R(if_false.at[i]));
}

template <class R, int Count>
COREHOOKS_INLINE auto magnitude(Registers<R, Count> values) {
  using Integers = decltype(R{} < R{});
  COREHOOKS_FOR_EACH_REGISTER(
      reinterpret_cast<R>(reinterpret_cast<Integers>(values.at[i]) & 0x7fffffff));
}

}  // namespace
}  // namespace corehooks
