"""Interprets the PTX of a compiled kernel, for all its threads at once, and checks each access.

Mosaic's own interpreter cannot run inline loads and stores, and misses races between blocks. This
one raises on an access to global memory that is misaligned or out of bounds, and if one thread
writes what another reads or writes. Threads move in step, so it trusts the barriers that Mosaic
puts around shared memory.
"""

import functools
import operator
import re

import jax.numpy as jnp
import numpy as np

THREADS, LANES = 128, 32
_SHARED_BYTES = 4096
_NOBODY, _SEVERAL = -1, -2
_U64 = np.uint64

_TYPES = {
    **{
        f"{k}{n}": np.dtype(f"{d}{n}")
        for k, d in (("b", "uint"), ("u", "uint"), ("s", "int"))
        for n in (8, 16, 32, 64)
    },
    **{f"f{n}": np.dtype(f"float{n}") for n in (16, 32, 64)},
    "bf16": np.dtype(jnp.bfloat16),
    "pred": np.dtype(bool),
}


class FaultError(Exception):
    pass


class _Buffer:
    """One argument of the kernel, and which thread has touched each entry."""

    def __init__(self, array):
        self.bytes, self.itemsize = array.reshape(-1).view(np.uint8), array.itemsize
        self.reader, self.writer = np.full((2, array.size), _NOBODY, np.int32)

    def touch(self, offsets, size, threads, writes):
        if (offsets % size).any():
            raise FaultError("a misaligned access")
        if (offsets < 0).any() or (offsets + size > self.bytes.size).any():
            raise FaultError("an access out of bounds")
        entries = offsets[:, None] // self.itemsize + np.arange(size // self.itemsize)
        threads = np.broadcast_to(threads[:, None], entries.shape)
        own = self.writer if writes else self.reader
        earlier = own[entries]
        own[entries] = threads
        own[entries[(own[entries] != threads) | ((earlier != _NOBODY) & (earlier != threads))]] = (
            _SEVERAL
        )
        writer, reader = self.writer[entries], self.reader[entries]
        is_shared = (writer == _SEVERAL) | ((reader != _NOBODY) & (reader != writer))
        if (is_shared & (writer != _NOBODY)).any():
            raise FaultError("a race")


def _parse(ptx):
    body = re.sub(
        r"//.*|^\s*\.(loc|reg|pragma|shared)\b.*", "", ptx[ptx.index(".entry") :], flags=re.M
    )
    body = body[body.index("{") + 1 : body.index("\n}")]
    program, labels = [], {}
    for statement in re.split(r"(?<=;)|(?<=:)\n", body):
        statement = (
            statement.strip("{}; \t\n")
            if "," not in statement
            else statement.lstrip("{} \t\n").rstrip("; \n")
        )
        if statement.endswith(":"):
            labels[statement[:-1]] = len(program)
        elif statement and not statement.startswith(".reg"):
            guard, opcode, rest = re.match(r"(?:@(\S+)\s+)?(\S+)\s*(.*)", statement, re.S).groups()
            operands = [x.strip() for x in re.findall(r"\s*\{[^}]*\}|[^,]+", rest)]
            program.append((guard, opcode.replace("::entry", "").split("."), operands))
    return program, labels


def interpret(ptx, blocks, arrays):
    """Runs the kernel on its arguments, and returns how many bytes it read of each."""
    machine = _Machine(blocks, arrays)
    program, labels = _parse(ptx)
    # The threads that wait at each instruction. The earliest go first, so those that part meet.
    waiting = {0: np.ones(blocks * THREADS, bool)}
    with np.errstate(all="ignore"):
        while waiting:
            place = min(waiting)
            present = waiting.pop(place)
            guard, (name, *flags), operands = program[place]
            machine.active = present & machine.get(guard, "pred") if guard else present
            moves = [(place + 1, present)]
            if name in ("bra", "ret"):
                moves = [(place + 1, present & ~machine.active)]
                moves += [(labels[operands[0]], machine.active)] if name == "bra" else []
            elif machine.active.any():
                machine.execute(name, flags, operands)
            for target, threads in moves:
                if threads.any():
                    waiting[target] = threads | waiting.get(target, False)
    return [int((x.reader != _NOBODY).sum()) * x.itemsize for x in machine.buffers]


def _wide(x):
    return x.astype(
        np.float64 if x.dtype.kind not in "iub" else np.int64 if x.dtype.kind == "i" else _U64
    )


def _shift_right(x, n):
    return _wide(x) >> np.minimum(n, 63).astype(_wide(x).dtype)


def _permute(a, b, selector):
    pair = _wide(a) | (_wide(b) << _U64(32))
    picks = [_wide(selector >> np.uint32(4 * i)) for i in range(4)]
    bytes_ = [(pair >> (8 * (pick & 7))) & 255 for pick in picks]
    bytes_ = [np.where(pick & 8, (x >> 7) * 255, x) for pick, x in zip(picks, bytes_, strict=True)]
    return sum(x << _U64(8 * i) for i, x in enumerate(bytes_))


def _extract_bits(x, start, length):
    bits = 8 * x.itemsize
    return (x << (bits - start - length).astype(x.dtype)) >> (bits - length).astype(x.dtype)


def _insert_bits(x, into, start, length):
    mask = ((_U64(1) << _wide(length)) - _U64(1)) << _wide(start)
    return (_wide(into) & ~mask) | ((_wide(x) << _wide(start)) & mask)


def _divide(x, y):
    return (x - np.fmod(x, y)) // y if x.dtype.kind in "iu" else x / y


_ARITHMETIC = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "mad": lambda a, b, c: a * b + c,
    "fma": lambda a, b, c: _wide(a) * b + c,
    "div": _divide,
    "rem": np.fmod,
    "rcp": lambda x: 1 / x,
    "neg": operator.neg,
    "abs": np.abs,
    "min": np.fmin,
    "max": np.fmax,
    "sqrt": np.sqrt,
    "ex2": np.exp2,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
    "shl": lambda x, n: _wide(x) << np.minimum(n, 63).astype(_U64),
    "shr": _shift_right,
    "prmt": _permute,
    "bfe": _extract_bits,
    "bfi": _insert_bits,
    "copysign": lambda sign, x: np.copysign(x, sign),
}
_COMPARISONS = {
    **{name: getattr(operator, name) for name in ("eq", "lt", "le", "gt", "ge")},
    "ne": lambda x, y: (x < y) | (x > y),
    "nan": lambda x, y: (x != x) | (y != y),
    "num": lambda x, y: (x == x) & (y == y),
}


class _Machine:
    def __init__(self, blocks, arrays):
        self.threads = np.arange(blocks * THREADS, dtype=np.int32)
        self.block, self.active = self.threads // THREADS, None
        self.registers = {"%tid.x": _U64(self.threads % THREADS), "%ctaid.x": _U64(self.block)}
        self.buffers = [_Buffer(x) for x in arrays]
        self.shared = np.full(blocks * _SHARED_BYTES, 255, np.uint8)

    def get(self, operand, kind):
        dtype = _TYPES[kind]
        if operand.startswith("!"):
            return ~self.get(operand[1:], kind)
        if operand in self.registers:
            bits = self.registers[operand]
        else:
            # What is left is a register that was never set, or the start of shared memory.
            is_number = re.match(r"-?\d", operand)
            value = (
                int(re.sub("^0[fd]", "0x", operand).rstrip("U"), 0)
                if is_number
                else -operand.startswith("%")
            )
            bits = np.full(self.threads.shape, value % 2**64, _U64)
        return bits != 0 if kind == "pred" else bits.astype(f"u{dtype.itemsize}").view(dtype)

    def set(self, register, x, kind):
        x = x.astype(_TYPES[kind])
        bits = x.astype(_U64) if x.dtype.kind in "iub" else _U64(x.view(f"u{x.itemsize}"))
        self.registers[register] = np.where(
            self.active, bits, self.registers.get(register, ~_U64(0))
        )

    def execute(self, name, flags, operands):
        if hasattr(self, f"_{name}"):
            return getattr(self, f"_{name}")(flags, *operands)
        kind, (result, *sources) = flags[-1], operands
        if kind.endswith("x2"):
            half = _TYPES[kind[:-2]]
            pair = f"b{16 * half.itemsize}"
            value = _ARITHMETIC[name](*(self.get(x, pair).view(half) for x in sources))
            return self.set(result, value.astype(half).view(_TYPES[pair]), pair)
        if "wide" in flags or "hi" in flags:
            product = _wide(self.get(sources[0], kind)) * _wide(self.get(sources[1], kind))
            bits = int(kind[1:])
            if "hi" in flags:
                product >>= bits
            else:
                kind = f"{kind[0]}{2 * bits}"
            product += sum(_wide(self.get(x, kind)) for x in sources[2:])
            return self.set(result, product, kind)
        function = (
            {"max": np.maximum, "min": np.minimum}[name] if "NaN" in flags else _ARITHMETIC[name]
        )
        values = [self.get(x, kind) for x in sources]
        if flags[-2:-1] == ["f32"]:
            # Blackwell adds 16-bit numbers, or their product, to a float32.
            values[-1], kind = self.get(sources[-1], "f32"), "f32"
        value = function(*values)
        if "rm" in flags:
            nearest = value.astype(_TYPES[kind])
            value = np.where(nearest > value, np.nextafter(nearest, -np.inf), nearest)
        self.set(result, value, kind)

    def _require_whole(self, group):
        active = self.active.reshape(-1, group)
        if (active.any(1) != active.all(1)).any():
            raise FaultError("only some threads reach a collective instruction")

    def _fence(self, flags):
        pass

    def _bar(self, flags, *operands):
        self._require_whole(THREADS)

    def _elect(self, flags, results, mask):
        self.set(results.split("|")[1], self.threads % LANES == 0, "pred")

    def _cvta(self, flags, result, source):
        self._mov(flags, result, source)

    def _mov(self, flags, result, source):
        kind = flags[-1]
        if "{" not in result + source:
            return self.set(result, self.get(source, kind), kind)
        parts = _names(result if "{" in result else source)
        bits = int(kind[1:]) // len(parts)
        if "{" in source:
            pieces = [_wide(self.get(x, f"b{bits}")) << _U64(bits * i) for i, x in enumerate(parts)]
            return self.set(result, sum(pieces), kind)
        whole = _wide(self.get(source, kind))
        for i, part in enumerate(parts):
            self.set(part, whole >> _U64(bits * i), f"b{bits}")

    def _cvt(self, flags, result, *sources):
        to, kind = flags[-2:]
        values = [self.get(x, kind) for x in sources]
        if to.endswith("x2"):
            high, low = (_wide(x.astype(_TYPES[to[:-2]]).view(np.uint16)) for x in values)
            return self.set(result, (high << _U64(16)) | low, "b32")
        (x,) = values
        for flag, function in (("rni", np.rint), ("rzi", np.trunc), ("rmi", np.floor)):
            x = function(x) if flag in flags else x
        self.set(result, np.clip(np.nan_to_num(x), 0, 1) if "sat" in flags else x, to)

    def _selp(self, flags, result, a, b, condition):
        kind = f"b{flags[-1][1:]}"
        self.set(
            result,
            np.where(self.get(condition, "pred"), self.get(a, kind), self.get(b, kind)),
            kind,
        )

    def _setp(self, flags, result, a, b, other=None):
        x, y = self.get(a, flags[-1]), self.get(b, flags[-1])
        holds = _COMPARISONS[flags[0].removesuffix("u")](x, y)
        holds = holds | _COMPARISONS["nan"](x, y) if flags[0].endswith("u") else holds
        holds = _ARITHMETIC[flags[1]](holds, self.get(other, "pred")) if other else holds
        self.set(result, holds, "pred")

    def _shfl(self, flags, results, source, lane, *limits):
        self._require_whole(LANES)
        lane = self.get(lane, "s32") % LANES
        origin = (
            self.threads ^ lane if "bfly" in flags else self.threads - self.threads % LANES + lane
        )
        self.set(results.split("|")[0], self.get(source, "b32")[origin], "b32")

    def _redux(self, flags, result, source, mask):
        self._require_whole(LANES)
        reduced = getattr(np, flags[1])(self.get(source, flags[-1]).reshape(-1, LANES), 1)
        self.set(result, reduced.repeat(LANES), flags[-1])

    def _places(self, flags, address, size, writes):
        """Returns the memory, and the bytes of it that each active thread accesses."""
        base, _, offset = address.strip("[] ").partition("+")
        addresses = (self.get(base, "s64") + int(offset or 0))[self.active]
        if "shared" in flags:
            memory, offsets = (
                self.shared,
                addresses % 2**32 + self.block[self.active] * _SHARED_BYTES,
            )
        else:
            (index,) = np.unique((addresses + 2**39) >> 40)
            buffer, offsets = self.buffers[index - 1], addresses - (index << 40)
            buffer.touch(offsets, size, self.threads[self.active], writes)
            memory = buffer.bytes
        return memory, offsets[:, None] + np.arange(size)

    def _ld(self, flags, results, address):
        if "param" in flags:
            index = int(re.search(r"_(\d+)\]", address)[1])
            return self.set(results, np.full(self.threads.shape, (index + 1) << 40), "b64")
        names, dtype = _names(results), _TYPES[flags[-1]]
        memory, places = self._places(flags, address, dtype.itemsize * len(names), writes=False)
        words = np.zeros((len(self.threads), len(names)), dtype)
        words[self.active] = memory[places].view(dtype)
        for name, word in zip(names, words.T, strict=True):
            self.set(name, word, flags[-1])

    def _st(self, flags, address, sources):
        words = np.stack([self.get(x, flags[-1])[self.active] for x in _names(sources)], 1)
        memory, places = self._places(flags, address, words[0].nbytes, writes=True)
        memory[places] = words.view(np.uint8)


@functools.cache
def _names(operand):
    return [name.strip() for name in operand.strip("{} ").split(",")]
