#include "jit/emitter.h"

#include <algorithm>
#include <bit>
#include <sstream>

namespace sdpa_ext::jit {
namespace {

using Kind = Word::Kind;

constexpr const char* kStorageTypes[] = {"uint8_t", "uint8_t", "int8_t",       "int16_t",
                                         "int32_t", "int64_t", "mod::Float16", "mod::BFloat16",
                                         "float",   "double"};
constexpr const char* kPosition = "int b, int h, int q, int k";

template <class... Parts>
std::string text(const Parts&... parts) {
  std::ostringstream stream;
  stream.imbue(std::locale::classic());
  (stream << ... << parts);
  return stream.str();
}

std::string name(int value) { return text("v", value); }
const char* spelled(bool truth) { return truth ? "true" : "false"; }

bool has_fast_form(Op op) {
  constexpr Op kOps[] = {Op::Div,  Op::Pow,  Op::Exp,     Op::Exp2, Op::Log, Op::Log2,
                         Op::Sqrt, Op::Tanh, Op::Sigmoid, Op::Sin,  Op::Cos};
  return std::ranges::count(kOps, op) > 0;
}

// Where the last bit of a real decides a bucket or a comparison, as in T5's int(log(n) / log(m)),
// it must be PyTorch's. What follows from the score is rounded otherwise in any case.
std::vector<bool> values_that_must_be_exact(const ModProgram& program) {
  const int count = static_cast<int>(program.values.size());
  std::vector<bool> follows_score(count), exact(count);
  for (int index = 0; index < count; ++index) {
    const Instruction& value = program.values[index];
    follows_score[index] =
        value.op == Op::Score ||
        std::ranges::any_of(value.operands, [&](int operand) { return follows_score[operand]; });
  }
  for (int index = count - 1; index >= 0; --index) {
    const Instruction& value = program.values[index];
    const bool jumps = value.type != Type::Real || value.op == Op::Floor || value.op == Op::Round ||
                       value.op == Op::Remainder;
    if (follows_score[index] || !(jumps || exact[index])) continue;
    for (const int operand : value.operands) exact[operand] = true;
  }
  return exact;
}

class Emitter {
 public:
  Emitter(const ModProgram& program, const Specialization& specialization)
      : program_(program), known_(specialization), exact_(values_that_must_be_exact(program)) {}

  EmittedMod run() {
    const std::string scored = text("(float s, ", kPosition, ")");
    std::string functions = function("float score" + scored, program_.score);
    functions += function("float derivative" + scored, program_.derivative);
    functions += function(text("bool visible(", kPosition, ")"), program_.visible);
    functions += captured_gradients();
    for (const int value : program_.needed_for({program_.visible})) {
      result_.mask_reads_batch |= program_.values[value].op == Op::Batch;
      result_.mask_reads_head |= program_.values[value].op == Op::Head;
    }

    const auto flag = [](const char* flag_name, bool truth) {
      return text("  static constexpr bool ", flag_name, " = ", spelled(truth), ";\n");
    };
    result_.source =
        text("namespace mod = ::sdpa_ext::mod;\n\nstruct UserMod {\n",
             flag("kChangesScores", program_.changes_scores()), flag("kMasks", program_.masks()),
             flag("kHasCapturedGradients", result_.has_captured_gradients),
             flag("kHasShortGradients", has_short_gradients_),
             flag("kHasUnitDerivative", program_.has_unit_derivative()), "  int64_t words[",
             std::max<size_t>(result_.words.size(), 1), "];\n", functions, "};\n");
    return std::move(result_);
  }

 private:
  std::string function(const std::string& signature, int result) {
    return text("\n  SDPA_DEVICE ", signature, " const {\n", statements({result}), "    return ",
                name(result), ";\n  }\n");
  }

  std::string captured_gradients() {
    std::vector<int> needed;
    std::string additions;
    for (const auto& [load, derivative] : program_.load_derivatives) {
      const int tensor = program_.tensor_of(load);
      if (!known_.tensors[tensor].needs_gradient) continue;
      const std::vector<int>& indices = program_.values[load].operands;
      needed.insert(needed.end(), indices.begin(), indices.end());
      needed.push_back(derivative);

      std::string offset = indices.empty() ? "0" : index_of(load, 0);
      for (int dim = 1; dim < std::ssize(indices); ++dim) {
        offset =
            text("(", offset, ") * ", extent(Kind::Size, tensor, dim), " + ", index_of(load, dim));
      }
      const std::string addend = program_.values[derivative].op == Op::RealConstant
                                     ? text("grad * ", name(derivative))
                                     : text("mod::chain(grad, ", name(derivative), ")");
      additions += text("    add(reinterpret_cast<float*>(", word({Kind::Gradient, tensor}),
                        ") + (", offset, "), ", addend, ");\n");
      result_.has_captured_gradients = true;
    }
    const std::string body = statements(needed);
    has_short_gradients_ =
        std::ranges::count(additions, '\n') <= 1 && std::ranges::count(body, '\n') <= 10;
    return text("\n  template <class Add>\n  SDPA_DEVICE void captured_gradients(float s, ",
                "float grad, ", kPosition, ", Add add) const {\n", body, additions, "  }\n");
  }

  std::string statements(const std::vector<int>& results) {
    std::string lines;
    for (const int value : program_.needed_for(results)) {
      lines += text("    [[maybe_unused]] const ", type_of(value), " ", name(value), " = ",
                    expression(value), ";\n");
    }
    return lines;
  }

  std::string expression(int index) {
    const Instruction& value = program_.values[index];
    const std::vector<int>& operands = value.operands;
    switch (value.op) {
      case Op::Score:
      case Op::Batch:
      case Op::Head:
      case Op::Query:
      case Op::Key:
        return {"sbhqk"[static_cast<int>(value.op)]};
      case Op::BoolConstant:
        return spelled(value.integer);
      case Op::IntegerConstant:
        return text(type_of(index), "(", static_cast<uint64_t>(value.integer), "ull)");
      case Op::RealConstant:
        return text("mod::real(", std::bit_cast<uint32_t>(static_cast<float>(value.real)), "u)");
      case Op::IntegerArgument:
        return word({Kind::Integer, index});
      case Op::RealArgument:
      case Op::ToReal:
        if (is_known_real(index)) return text("mod::real(", word({Kind::Real, index}), ")");
        return text("float(", name(operands[0]), ")");
      case Op::Load:
        return load(index);
      case Op::Detach:
        return name(operands[0]);
      case Op::Select:
        return text(name(operands[0]), " ? ", name(operands[1]), " : ", name(operands[2]));
      case Op::Div:
        if (!is_fast(index) || !is_known_real(operands[1])) break;
        return text(name(operands[0]), " * mod::real(", word({Kind::Reciprocal, operands[1]}), ")");
      case Op::FloorDiv:
      case Op::Remainder:
        if (known_.values[index].has_known_divisor) return known_division(index);
        break;
      default:
        break;
    }

    // Integers meet at one width.
    std::string list;
    for (const int operand : operands) {
      const bool widen = program_.values[operand].type == Type::Integer && !is_narrow(index);
      list +=
          text(list.empty() ? "" : ", ", widen ? "int64_t(" : "", name(operand), widen ? ")" : "");
    }
    return text(is_fast(index) ? "mod::fast::" : "mod::", name_of(value.op), "(", list, ")");
  }

  std::string known_division(int index) {
    const int dividend = program_.values[index].operands[0];
    const int divisor = program_.values[index].operands[1];
    const bool narrow = is_narrow(index);
    const std::string quotient =
        text("mod::known_floor_div<", spelled(known_.values[dividend].nonnegative), ">(",
             narrow ? "int32_t(" : "int64_t(", name(dividend), "), ",
             word({narrow ? Kind::Multiplier32 : Kind::Multiplier64, divisor}), ", ",
             word({Kind::Shift, divisor}), ")");
    if (program_.values[index].op == Op::FloorDiv) return quotient;
    const char* type = narrow ? "<int32_t>(" : "<int64_t>(";
    return text("mod::sub", type, name(dividend), ", mod::mul", type, quotient, ", ", name(divisor),
                "))");
  }

  std::string load(int index) {
    const int tensor = program_.tensor_of(index);
    const int rank = program_.tensors[tensor].rank;
    std::string offset = rank == 0 ? "0" : "";
    for (int dim = 0; dim < rank; ++dim) {
      offset += text(dim == 0 ? "" : " + ", index_of(index, dim));
      if (dim == rank - 1 && known_.tensors[tensor].dense_rows) break;
      offset += text(" * ", extent(Kind::Stride, tensor, dim));
    }
    return text("mod::load(reinterpret_cast<const ",
                kStorageTypes[static_cast<int>(known_.tensors[tensor].storage)], "*>(",
                word({Kind::Data, tensor}), ") + (", offset, "))");
  }

  // A load's index along a dim, inside the tensor.
  std::string index_of(int load, int dim) {
    const int tensor = program_.tensor_of(load);
    const int index = program_.values[load].operands[dim];
    const bool narrow = known_.values[index].narrow && known_.tensors[tensor].narrow;
    const std::string size =
        known_.values[index].nonnegative ? "" : word({Kind::Size, tensor, dim}) + ", ";
    return text(offset_type(tensor), "(mod::inside<", narrow ? "uint32_t" : "uint64_t", ">(",
                name(index), ", ", size, word({Kind::LastIndex, tensor, dim}), "))");
  }

  std::string extent(Kind kind, int tensor, int dim) {
    return text(offset_type(tensor), "(", word({kind, tensor, dim}), ")");
  }

  std::string word(Word wanted) {
    std::vector<Word>& words = result_.words;
    const size_t position = std::ranges::find(words, wanted) - words.begin();
    if (position == words.size()) words.push_back(wanted);
    return text("words[", position, "]");
  }

  const char* offset_type(int tensor) const {
    return known_.tensors[tensor].narrow ? "uint32_t" : "uint64_t";
  }

  const char* type_of(int index) const {
    const Type type = program_.values[index].type;
    if (type != Type::Integer) return type == Type::Bool ? "bool" : "float";
    return known_.values[index].narrow ? "int32_t" : "int64_t";
  }

  // Whether a value and its operands all fit 32 bits.
  bool is_narrow(int index) const {
    const auto narrow = [&](int value) { return known_.values[value].narrow; };
    return narrow(index) && std::ranges::all_of(program_.values[index].operands, narrow);
  }

  bool is_fast(int index) const {
    const Instruction& value = program_.values[index];
    return value.type == Type::Real && has_fast_form(value.op) && !known_.precise && !exact_[index];
  }

  bool is_known_real(int index) const {
    const Instruction& value = program_.values[index];
    return value.op == Op::RealArgument ||
           (value.op == Op::ToReal && program_.values[value.operands[0]].op == Op::IntegerArgument);
  }

  const ModProgram& program_;
  const Specialization& known_;
  const std::vector<bool> exact_;
  EmittedMod result_;
  bool has_short_gradients_ = false;
};

}  // namespace

EmittedMod emit(const ModProgram& program, const Specialization& specialization) {
  return Emitter(program, specialization).run();
}

}  // namespace sdpa_ext::jit
