#include "jit/binding.h"

#include <bit>
#include <map>
#include <mutex>

#include "jit/emitter.h"

namespace sdpa_ext::jit {
namespace {

const EmittedMod& emitted_once(const ModProgram& program, const Specialization& specialization) {
  static std::mutex mutex;
  static auto& sources = *new std::map<const ModProgram*, std::map<Specialization, EmittedMod>>;
  const std::lock_guard lock(mutex);
  auto& of_program = sources[&program];
  auto found = of_program.find(specialization);
  if (found == of_program.end()) {
    found = of_program.emplace(specialization, emit(program, specialization)).first;
  }
  return found->second;
}

// For n below 2^(bits - 1), n / divisor is n * multiplier >> (bits - 1 + shift).
int shift_for(uint64_t divisor) { return std::bit_width(divisor - 1); }

int64_t multiplier_for(uint64_t divisor, int bits) {
  const __uint128_t power = __uint128_t{1} << (bits - 1 + shift_for(divisor));
  return static_cast<int64_t>((power + divisor - 1) / divisor);
}

int64_t contents_of(const Word& word, const ModProgram& program, const ModArguments& arguments) {
  const auto integer = [&](int value) { return *known_integer(program.values[value], arguments); };
  const auto real = [&] {
    const Instruction& value = program.values[word.subject];
    return value.op == Op::ToReal ? static_cast<float>(integer(value.operands[0]))
                                  : static_cast<float>(arguments.reals[value.integer]);
  };
  const auto tensor = [&]() -> const TensorArgument& { return arguments.tensors[word.subject]; };
  switch (word.kind) {
    case Word::Kind::Integer:
      return integer(word.subject);
    case Word::Kind::Real:
      return std::bit_cast<uint32_t>(real());
    case Word::Kind::Reciprocal:
      return std::bit_cast<uint32_t>(1.f / real());
    case Word::Kind::Multiplier32:
      return multiplier_for(integer(word.subject), 32);
    case Word::Kind::Multiplier64:
      return multiplier_for(integer(word.subject), 64);
    case Word::Kind::Shift:
      return shift_for(integer(word.subject));
    case Word::Kind::Data:
      return reinterpret_cast<int64_t>(tensor().data);
    case Word::Kind::Gradient:
      return reinterpret_cast<int64_t>(tensor().gradient);
    case Word::Kind::Size:
      return tensor().sizes[word.dim];
    case Word::Kind::LastIndex:
      return tensor().sizes[word.dim] - 1;
    case Word::Kind::Stride:
      return tensor().strides[word.dim];
  }
  return 0;
}

}  // namespace

BoundMod bind(const ModProgram& program, const ModArguments& arguments) {
  const EmittedMod& emitted = emitted_once(program, Specialization::of(program, arguments));
  BoundMod bound;
  bound.source = &emitted.source;
  bound.words.resize(std::max<size_t>(emitted.words.size(), 1));
  for (size_t index = 0; index < emitted.words.size(); ++index) {
    bound.words[index] = contents_of(emitted.words[index], program, arguments);
  }
  bound.changes_scores = program.changes_scores();
  bound.masks = program.masks();
  bound.mask_reads_batch = emitted.mask_reads_batch;
  bound.mask_reads_head = emitted.mask_reads_head;
  return bound;
}

}  // namespace sdpa_ext::jit
