"""Which names stand for parts of one register, on x86-64 and on AArch64."""

import re
from functools import cache

_SUPER_REGISTERS = {
    r"\$[re]?([abcd])[xlh]": r"$r\1x",
    r"\$[re]?(si|di|bp)l?": r"$r\1",
    r"\$(r\d+)[dwb]": r"$\1",
    r"\$[xyz]mm(\d+)": r"$xmm\1",
    r"\$w(\d+)": r"$x\1",
    r"\$fp": "$x29",
    r"\$lr": "$x30",
    r"\$[bhsd](\d+)": r"$q\1",
}


@cache
def super_register(register: str) -> str:
    """The widest register that this is part of: `$rax` for `$al`. Vectors have one name each."""
    for part, name in _SUPER_REGISTERS.items():
        if found := re.fullmatch(part, register):
            return found.expand(name)
    return register
