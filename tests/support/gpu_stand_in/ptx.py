"""Runs the PTX that IREE generates, by translating it to C. An instruction that it lacks is an error."""

import ctypes
import re
import subprocess
import tempfile
from pathlib import Path

FAULTS = (None, "reads or writes out of bounds", "makes a misaligned access", "has lanes that miss a shuffle")
#: `a` to `d` are the operands. `WIDE` is their type at twice the width.
FORMULAS = {
    "add": "a + b", "sub": "a - b", "mul": "a * b", "mul.lo": "a * b", "mad.lo": "a * b + c", "neg": "-a",
    "mul.wide": "(WIDE)a * b", "mad.wide": "(WIDE)a * b + c", "mul.hi": "(WIDE)a * b >> 8 * sizeof a",
    "and": "a & b", "or": "a | b", "xor": "a ^ b", "not": "~a", "not.pred": "!a", "mov": "a",
    "div": "b ? a / b : -1", "rem": "b ? a % b : -1", "abs": "a < 0 ? -a : a", "selp": "c ? a : b",
    "min": "a < b ? a : b", "max": "a > b ? a : b", "min.f32": "fminf(a, b)", "max.f32": "fmaxf(a, b)",
    "max.NaN.f32": "a > b || a != a ? a : b", "min.NaN.f32": "a < b || a != a ? a : b",
    "shl": "b < 64 ? (u64)a << b : 0", "shr": "(WIDE)a >> (b < 8 * sizeof a ? b : 8 * sizeof a)",
    "bfe": "(typeof(a))((u64)a << 8 * sizeof a - b - c) >> 8 * sizeof a - c",
    "bfi": "b & ~(~(~0ULL << d) << c) | (a & ~(~0ULL << d)) << c", "prmt": "permute((u64)b << 32 | a, c)",
    "popc": "__builtin_popcountll(a)", "cvta.local": "a",
    "div.f32": "a / b", "fma.f32": "fmaf(a, b, c)", "rcp.f32": "1 / a", "rsqrt.f32": "1 / sqrtf(a)",
    "sqrt.f32": "sqrtf(a)", "ex2.f32": "exp2f(a)", "lg2.f32": "log2f(a)", "copysign.f32": "copysignf(b, a)",
}  # fmt: skip
COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
ROUNDINGS = {"rzi": "trunc", "rmi": "floor", "rpi": "ceil", "rni": "rint"}
#: These change the last bit of a result at most.
IGNORED = {"rn", "approx", "full", "ftz", "nc", "uni", "sync"}


class Module:
    def __init__(self, ptx):
        entries = re.findall(r"(?s)\.entry (\w+)\((.*?)\)(.*?)\n\{(.*?)\n\}", ptx)
        self.kernels = {name: Kernel(name, *parts) for name, *parts in entries}
        source = '#include "ptx.h"\n' + "\n".join(kernel.source for kernel in self.kernels.values())
        with tempfile.NamedTemporaryFile(suffix=".so") as library:
            flags = ["-shared", "-fPIC", "-fwrapv", "-w", f"-I{Path(__file__).parent}", "-o", library.name]
            subprocess.run(["cc", *flags, "-xc", "-", "-lm"], input=source, text=True, check=True)
            self.library = ctypes.CDLL(library.name)

    def execute(self, name, sizes, values, allocations):
        """`sizes` are the grid, the block and the shared memory."""
        ranges = [*(end for allocation in allocations for end in allocation), 0]
        arrays = [(ctypes.c_uint64 * len(each))(*each) for each in (sizes, values, ranges)]
        fault = self.library.launch(self.library[name], len(self.kernels[name].registers), *arrays)
        assert not fault, f"{name} {FAULTS[fault]}"


class Kernel:
    def __init__(self, name, parameters, directives, body):
        self.sizes = [int(bits) // 8 for bits in re.findall(r"\.param \.[ub](\d+)", parameters)]
        self.registers, lines = {}, []
        for line in filter(None, (line.split("//")[0].strip() for line in body.splitlines())):
            if line.endswith(":"):
                lines.append(line)
            elif not line.startswith("."):
                guard, opcode, operands = re.fullmatch(r"(?:@(\S+) )?(\S+?)(?:\s+(.*))?;", line).groups("")
                operands = [each.strip() for each in re.findall(r"\s*\{.*?\}|[^,]+", operands)]
                parts = [part for part in opcode.split(".") if part not in IGNORED]
                statement = self.instruction(parts, operands, f"after_{len(lines)}")
                lines.append(f"if ({self.read(guard, 'pred') if guard else 1}) {{ {statement}; }}")
        start = "reg *r = t->r; if (t->resume) goto *t->resume;"
        self.source = "\n".join([f"void {name}(struct thread *t) {{", start, *lines, "t->state = DONE; }"])

    def register(self, name):
        return f"r[{self.registers.setdefault(name, len(self.registers))}]"

    def read(self, operand, kind):
        if operand[0] == "!":
            return f"!{self.read(operand[1:], kind)}"
        if special := re.fullmatch(r"%(n?tid|n?ctaid)\.([xyz])", operand):
            return f"{'t->' * (special[1] == 'tid')}{special[1]}[{'xyz'.index(special[2])}]"
        if operand[0] == "%":
            return f"{self.register(operand)}.{kind}"
        if operand.startswith(("__dynamic_shared_memory__", "__local_depot")):
            return "0"
        bits = re.sub("^0[fd]", "0x", operand).removesuffix("U")
        return f"(reg){{.u64 = {bits}ULL}}.{kind}" if kind != "pred" else f"!!{bits}"

    def write(self, operand, kind, value):
        """An integer is extended to the whole register, as a load or a conversion does."""
        member = kind if kind[0] in "fp" else "u64"
        return f"{self.register(operand)}.{member} = ({kind})({value})"

    def instruction(self, parts, operands, label):
        name, kind = parts[0], parts[-1]
        if name == "ret":
            return "t->state = DONE; return"
        if name == "bra":
            return f"goto {operands[0]}"
        if name == "bar":
            return f"WAIT(AT_BARRIER, {label})"
        if name == "shfl":
            return self.shuffle(parts[1], operands, label)
        if name in ("ld", "st"):
            # IREE's kernels leave the space out only for their own stack.
            space = parts[1] if parts[1] in ("global", "shared", "param") else "local"
            return self.access(name, space, kind, operands)
        if name == "mov" and any("{" in each for each in operands):
            return self.repack(kind, *operands)
        if name == "cvt":
            return self.convert(parts, *operands)
        if name == "setp":
            return self.compare(parts, *operands)
        return self.compute(parts, *operands)

    def shuffle(self, mode, operands, label):
        result, value, lane, clamp, _ = operands
        assert clamp == "31"
        own = "(t->tid[0] + ntid[0] * (t->tid[1] + ntid[1] * t->tid[2])) ^"
        source = f"({({'bfly': own, 'idx': ''})[mode]} {self.read(lane, 'u32')}) % WARP"
        offer = f"t->offered = {self.read(value, 'u32')}, t->source = {source}"
        return f"{offer}; WAIT(AT_SHUFFLE, {label}) {self.write(result, 'u32', 't->taken')}"

    def access(self, name, space, kind, operands):
        values, address = operands if name == "ld" else operands[::-1]
        base, _, offset = address.strip("[]").partition("+")
        if space == "param":
            return self.write(values, kind, f"arguments[{base.rpartition('_')[2]}]")
        values = [each.strip() for each in values.strip("{}").split(",")]
        start = f"{self.read(base, 'u64')} + {offset or 0}"
        moves = [
            self.write(value, kind, f"p[{i}]") if name == "ld" else f"p[{i}] = {self.read(value, kind)}"
            for i, value in enumerate(values)
        ]
        return "; ".join([f"{kind} *p = in_{space}({start}, {len(values)} * sizeof *p)", *moves])

    def repack(self, kind, result, operand):
        """Joins registers into one, or splits one. The lowest bits come first."""
        names = re.findall(r"[\w%]+", operand if "{" in operand else result)
        bits = int(kind[1:]) // len(names)
        if "{" in operand:
            pieces = (f"(u64){self.read(name, f'u{bits}')} << {bits * i}" for i, name in enumerate(names))
            return self.write(result, kind, " | ".join(pieces))
        whole = self.read(operand, kind)
        return "; ".join(
            self.write(name, f"u{bits}", f"{whole} >> {bits * i}") for i, name in enumerate(names)
        )

    def convert(self, parts, result, operand):
        _, *modes, target, source = parts
        value = self.read(operand, source)
        for mode in modes:
            value = f"fmin(fmax({value}, 0), 1)" if mode == "sat" else f"{ROUNDINGS[mode]}({value})"
        if source[0] == "f" and target == "s32":
            value = f"{value} == {value} ? fmin(fmax({value}, INT32_MIN), INT32_MAX) : 0"
        return self.write(result, target, value)

    def compare(self, parts, result, a, b, other=None):
        test, (a, b) = parts[1], (self.read(each, parts[-1]) for each in (a, b))
        unordered = f"({a} != {a} || {b} != {b})"
        value = {"nan": unordered, "num": f"!{unordered}"}.get(test) or f"{a} {COMPARISONS[test[:2]]} {b}"
        if parts[-1][0] == "f" and test[:2] in COMPARISONS:
            value = f"{unordered} ? {int(test.endswith('u'))} : {value}"
        if other:
            value = f"({value}) {FORMULAS[parts[2]][2]} {self.read(other, 'pred')}"
        return self.write(result, "pred", value)

    def compute(self, parts, result, *operands):
        name, kind = ".".join(parts[:-1]), parts[-1]
        wide = "" if kind == "pred" else f"{kind[0].replace('b', 'u')}{2 * int(kind[1:])}"
        special = {"selp": [kind, kind, "pred"], "mad.wide": [kind, kind, wide]}
        kinds = [kind, "u32", "u32"] if name in ("shl", "shr", "bfe") else special.get(name, [kind] * 4)
        named = zip("abcd", kinds, operands, strict=False)
        inputs = "".join(f"{each} {letter} = {self.read(operand, each)}; " for letter, each, operand in named)
        formula = (FORMULAS.get(f"{name}.{kind}") or FORMULAS[name]).replace("WIDE", wide)
        return inputs + self.write(result, wide if name.endswith("wide") else kind, formula)
