"""PTX text as a list of instructions."""

import re
from dataclasses import dataclass
from typing import NamedTuple

TYPE = re.compile(r"[bsuf](8|16|32|64)|bf16|b?f16x2|tf32|pred")
LABEL = re.compile(r"([$\w]+):(?!:)[\s{}]*")
STATEMENT = re.compile(r"(?:@(\S+)\s+)?([\w.:]+)(.*)", re.S)
OPERAND = re.compile(r"\{[^}]*\}|\[[^\]]*\]|[^,\s]+")


class Address(NamedTuple):
    base: str
    offset: int


@dataclass
class Instruction:
    name: str
    """With its modifiers, as in `ld.global.v4.b32`."""
    guard: str | None
    operands: list
    """Each is a name or a number as text, a list of them, or an `Address`."""
    widths: dict
    """The bits of each register in scope. A predicate has one."""
    source: str
    """The file and line that it was compiled from."""

    def __post_init__(self):
        self.opcode, *modifiers = self.name.replace("::cta", "").split(".")
        self.types = [word for word in modifiers if TYPE.fullmatch(word)]
        self.modifiers = [word for word in modifiers if word not in self.types]

    def take(self, *choices):
        """Remove a modifier and return it, or None. One that nobody takes is an error."""
        for choice in choices:
            if choice in self.modifiers:
                self.modifiers.remove(choice)
                return choice
        return None

    def require(self, condition):
        if not condition:
            raise NotImplementedError(f"{self} is not emulated")

    def __str__(self):
        return f"{self.name} ({self.source})"


class Entry(NamedTuple):
    parameters: list
    instructions: list
    labels: dict
    """The index of the instruction that follows each label."""


def parse(ptx):
    if ".func" in ptx:
        raise NotImplementedError("calls are not emulated")
    ptx = ptx[ptx.index(".entry") :].split(".section")[0]
    ptx = re.sub(r"\.loc\b[^\n/]*(?://\s*([^\s:]+:\d+).*)?", r".loc \1;", ptx)
    head, body = re.sub(r"//.*|\.file\b.*", "", ptx).split("{", 1)
    instructions, labels, widths, source = [], {}, {}, "?"
    for text in body.split(";"):
        text = text.lstrip("{} \t\n")
        while label := LABEL.match(text):
            labels[label[1]], text = len(instructions), text[label.end() :]
        if text.startswith(".loc "):
            source = text[5:] or source
        elif text.startswith(".reg"):
            declared = _declared(text)
            # Inline assembly may declare a name again, with another type.
            if any(widths.get(name, bits) != bits for name, bits in declared.items()):
                widths = dict(widths)
            widths.update(declared)
        elif text and not text.startswith(".pragma"):
            guard, name, rest = STATEMENT.match(text).groups()
            operands = [_operand(word) for word in OPERAND.findall(rest)]
            instructions.append(Instruction(name, guard, operands, widths, source))
    return Entry(re.findall(r"\w+_param_\d+", head), instructions, labels)


def bits_of(kind):
    return 1 if kind == "pred" else 32 if kind.endswith("x2") else int(kind.lstrip("bfstu"))


def _declared(text):
    kind, rest = re.match(r"\.reg\s*\.(\w+)\s+(.*)", text, re.S).groups()
    names = []
    for name, count in re.findall(r"([%$\w]+)(?:<(\d+)>)?", rest):
        names += [f"{name}{number}" for number in range(int(count))] if count else [name]
    return dict.fromkeys(names, bits_of(kind))


def _operand(word):
    if word[0] == "{":
        return re.findall(r"[^{},\s]+", word)
    if word[0] == "[":
        base, _, offset = "".join(word[1:-1].split()).partition("+")
        return Address(base, int(offset or "0", 0))
    return word
