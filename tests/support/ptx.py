"""The few PTX instructions that our kernels spell out, as NVIDIA's manual defines them."""

import operator

import numpy as np


def _permute(low, high, selectors):
    """Each of four nibbles picks one of eight bytes. With 8 added, it spreads that byte's top bit."""
    both, result = np.uint64(low) | np.uint64(high) << np.uint64(32), 0
    for place in range(4):
        selector = np.uint64(selectors >> 4 * place & 15)
        byte = both >> 8 * (selector & 7) & 255
        result = result | np.where(selector & 8, (byte >> 7) * 255, byte) << 8 * place
    return result.astype(np.uint32)


_INSTRUCTIONS = {
    "and.b32": operator.and_,
    "xor.b32": operator.xor,
    "shl.b32": operator.lshift,
    "shr.b32": operator.rshift,
    "prmt.b32": _permute,
}


def run_ptx(text, registers):
    """Gives the registers afterwards. An output may share an input's register, and then spoils it."""
    inputs, registers = list(registers), dict(registers)
    for statement in text.strip("{}").split(";")[:-1]:
        name, target, *operands = statement.replace(",", " ").split()
        if name != ".reg":
            values = (np.uint32(int(each, 0)) if each[0].isdigit() else registers[each] for each in operands)
            registers[target] = _INSTRUCTIONS[name](*values)
            if target.startswith("$"):
                registers = {key: value for key, value in registers.items() if key not in inputs}
    return registers
