"""Translates nvcc's PTX into C, with a function for each kernel that runs one thread of it.

That serves kernels without barriers or shared memory. Anything that is not listed here is an error.
The C uses the helpers of ptx_helpers.h.
"""

import re

INTEGERS = {
    f"{kind}{bits}": f"{'int' if kind == 's' else 'uint'}{bits}_t"
    for kind in "sub"
    for bits in (16, 32, 64)
}
C_TYPES = {**INTEGERS, "f32": "float", "pred": "uint32_t"}
SPECIAL_REGISTERS = {"%tid.x": "thread", "%ctaid.x": "block"}

# By opcode without its type. Each float operation names its rounding, so none may be contracted.
FLOAT_OPERATIONS = {
    "abs": "fabsf({0})",
    "add.rn": "{0} + {1}",
    "copysign": "copysignf({1}, {0})",
    "div.rn": "{0} / {1}",
    "ex2.approx.ftz": "exp2f({0})",
    "fma.rn": "fmaf({0}, {1}, {2})",
    "max": "fmaxf({0}, {1})",
    "min": "fminf({0}, {1})",
    "mul.rn": "{0} * {1}",
    "neg": "-{0}",
    "rcp.rn": "1.0f / {0}",
    "sqrt.rn": "sqrtf({0})",
    "sub.rn": "{0} - {1}",
}
INTEGER_OPERATIONS = {
    "add": "{0} + {1}",
    "and": "{0} & {1}",
    "cvta.to.global": "{0}",
    "mad.lo": "{0} * {1} + {2}",
    "max": "{0} > {1} ? {0} : {1}",
    "min": "{0} < {1} ? {0} : {1}",
    "mul.lo": "{0} * {1}",
    "neg": "-{0}",
    "not": "~{0}",
    "or": "{0} | {1}",
    "shl": "SHIFT_LEFT({0}, {1})",
    "shr": "SHIFT_RIGHT({0}, {1})",
    "sub": "{0} - {1}",
    "xor": "{0} ^ {1}",
}
PREDICATE_OPERATIONS = {"and": "{0} && {1}", "not": "!{0}", "or": "{0} || {1}", "xor": "{0} != {1}"}
ORDERINGS = {"eq": "{0} == {1}", "ge": "{0} >= {1}", "gt": "{0} > {1}"}
ORDERINGS |= {"le": "{0} <= {1}", "lt": "{0} < {1}"}
INTEGER_COMPARISONS = {**ORDERINGS, "ne": "{0} != {1}"}
# A name that ends in "u" is true if an operand is NaN.
FLOAT_COMPARISONS = {**ORDERINGS, "neu": "{0} != {1}", "geu": "!({0} < {1})"}
FLOAT_COMPARISONS |= {"gtu": "!({0} <= {1})", "leu": "!({0} > {1})", "ltu": "!({0} >= {1})"}
FLOAT_COMPARISONS["nan"] = "({0} != {0} || {1} != {1})"
# The type of the result, the helper that gives it, and the type of the operand.
CONVERSIONS = {
    "cvt.f32.bf16": ("f32", "from_bf16", "b16"),
    "cvt.f32.f16": ("f32", "from_f16", "b16"),
    "cvt.rn.bf16.f32": ("b16", "to_bf16", "f32"),
    "cvt.rn.f16.f32": ("b16", "to_f16", "f32"),
    "cvt.rni.f32.f32": ("f32", "rintf", "f32"),
    "cvt.rzi.s32.f32": ("s32", "to_s32", "f32"),
}
MEMORY_ACCESS = re.compile(r"(ld|st)\.(param|global)(?:\.cs)?(?:\.v[24])?\.(\w+)")


class UnknownPTXError(Exception):
    pass


def kernels_in(ptx):
    """The C source of each kernel, by its mangled name. Each defines a function of that name."""
    entries = re.findall(r"\.entry (\w+)\((.*?)\)\s*\{\n(.*?)\n\}\n", ptx, re.DOTALL)
    if len(entries) != ptx.count(".entry ") or ".func " in ptx:
        raise UnknownPTXError("This PTX has a device function, or a kernel with directives.")
    return {name: Kernel(name, parameters).translate(body) for name, parameters, body in entries}


class Kernel:
    def __init__(self, name, parameters):
        self.name = name
        found = re.fullmatch(r"\s*(?:\.param \.align \d+ \.b8 (\w+)\[(\d+)\])?\s*", parameters)
        if not found:
            raise UnknownPTXError(f"A kernel may take one struct, not: {parameters}")
        self.parameter, self.parameter_bytes = found[1], int(found[2] or 0)
        self.register_types = {}  # By the letters of their names.
        self.global_accesses = 0

    def translate(self, body):
        lines = (line.partition("//")[0].strip() for line in body.splitlines())
        # Inline assembly comes in braces of its own.
        lines = (line[1:-1].strip() if line.startswith("{") else line for line in lines)
        statements = [self.statement(line) for line in lines if line]
        return "\n".join(
            [
                f"const size_t {self.name}_parameter_bytes = {self.parameter_bytes};",
                f"_Static_assert({self.global_accesses} <= MOST_ACCESSES);",
                f"int {self.name}(struct Launch* launch, uint32_t block, uint32_t thread) {{",
                *statements,
                "}\n",
            ]
        )

    def statement(self, line):
        if found := re.fullmatch(r"\.reg \.(\w+)\s+%([a-z]+)<(\d+)>;", line):
            kind, letters, count = found.groups()
            self.register_types[letters] = kind
            return f"{C_TYPES[kind]} {', '.join(f'{letters}{i}' for i in range(int(count)))};"
        if found := re.fullmatch(r"\$(\w+):", line):
            return f"{found[1]}:;"
        if line == '.pragma "nounroll";':
            return ""
        found = re.fullmatch(r"(?:@(!?)%(\w+)\s+)?([a-z][\w.]*)\s*(.*);", line)
        operands = re.findall(r"\{[^}]*\}|[^,\s]+", found[4]) if found else []
        code = found and self.instruction(found[3], operands)
        if not code:
            raise UnknownPTXError(f"Teach tests/simulator/ptx.py this line: {line}")
        return f"if ({found[1]}{found[2]}) {{ {code} }}" if found[2] else f"{{ {code} }}"

    def instruction(self, opcode, operands):
        """Returns None for one that it does not know."""
        if opcode == "ret":
            return "return 0;"
        if opcode in ("bra", "bra.uni"):
            return f"goto {operands[0].removeprefix('$')};"
        if found := MEMORY_ACCESS.fullmatch(opcode):
            return self.memory_access(*found.groups(), operands)
        if not operands:
            return None
        target, *sources = operands
        if opcode in CONVERSIONS:
            result, helper, source = CONVERSIONS[opcode]
            return self.write(target, result, f"{helper}({self.read(sources[0], source)})")
        operation, _, kind = opcode.rpartition(".")
        if kind not in C_TYPES:
            return None
        if operation == "mov":
            return self.move(target, sources[0], kind)
        values = [self.read(source, kind) for source in sources]
        if operation == "selp":
            condition = self.read(sources[2], "pred")
            return self.write(target, kind, f"{condition} ? {values[0]} : {values[1]}")
        if operation.startswith("setp."):
            comparisons = FLOAT_COMPARISONS if kind == "f32" else INTEGER_COMPARISONS
            formula = comparisons.get(operation.removeprefix("setp."))
            return formula and self.write(target, "pred", formula.format(*values))
        if kind in INTEGERS and operation.removeprefix("cvt.") in INTEGERS:
            return self.write(target, operation.removeprefix("cvt."), values[0])
        if operation == "mul.wide" and kind in ("s32", "u32"):
            wide = f"{kind[0]}64"
            return self.write(target, wide, f"({C_TYPES[wide]}){values[0]} * {values[1]}")
        formulas = {"f32": FLOAT_OPERATIONS, "pred": PREDICATE_OPERATIONS}
        formula = formulas.get(kind, INTEGER_OPERATIONS).get(operation)
        return formula and self.write(target, kind, formula.format(*values))

    def move(self, target, source, kind):
        """Also packs two registers into one of twice the width, and unpacks that."""
        if "{" not in target + source:
            return self.write(target, kind, self.read(source, kind))
        bits = int(kind[1:]) // 2
        if source.startswith("{"):
            low, high = (self.read(part, f"b{bits}") for part in _listed(source))
            return self.write(target, kind, f"{low} | ({C_TYPES[kind]}){high} << {bits}")
        low, high = _listed(target)
        whole = self.read(source, kind)
        halves = (low, whole), (high, f"{whole} >> {bits}")
        return " ".join(self.write(half, f"b{bits}", value) for half, value in halves)

    def memory_access(self, direction, space, kind, operands):
        registers, address = operands if direction == "ld" else reversed(operands)
        registers, (base, _, offset) = _listed(registers), address.strip("[]").partition("+")
        size = f"{len(registers)} * sizeof({C_TYPES[kind]})"
        code = [f"uint64_t at = {self.read(base, 'u64')} + {offset or 0};"]
        if space == "global":
            code.append(f"CHECK_GLOBAL({self.global_accesses}, at, {size});")
            self.global_accesses += 1
        else:
            code.append(f"CHECK_PARAMETER(at, {size}, {self.parameter_bytes});")
        for index, register in enumerate(registers):
            element = f"(({C_TYPES[kind]}*)at)[{index}]"
            if direction == "ld":
                code.append(self.write(register, kind, element))
            else:
                code.append(f"{element} = {self.read(register, kind)};")
        return " ".join(code)

    def read(self, operand, kind):
        """A C expression of the instruction's type, with the operand's bits."""
        if operand == self.parameter:
            return "launch->parameter"
        if operand in SPECIAL_REGISTERS:
            return SPECIAL_REGISTERS[operand]
        if re.fullmatch(r"0f[0-9A-F]{8}", operand):
            value, is_float = f"0x{operand[2:]}u", False
        elif re.fullmatch(r"-?\d+", operand):
            value, is_float = f"{operand}ull", False
        else:
            value, is_float = operand[1:], self.type_of(operand) == "f32"
        if kind == "f32":
            return value if is_float else f"as_float({value})"
        return f"(({C_TYPES[kind]}){f'as_bits({value})' if is_float else value})"

    def write(self, register, kind, expression):
        if register == "_":
            return ""
        value = f"({C_TYPES[kind]})({expression})"
        if (self.type_of(register) == "f32") != (kind == "f32"):
            value = f"as_bits({value})" if kind == "f32" else f"as_float({value})"
        return f"{register[1:]} = {value};"

    def type_of(self, register):
        found = re.fullmatch(r"%([a-z]+)\d+", register)
        if not found or found[1] not in self.register_types:
            raise UnknownPTXError(f"Teach tests/simulator/ptx.py this operand: {register}")
        return self.register_types[found[1]]


def _listed(operand):
    return [part.strip() for part in operand.strip("{}").split(",")]
