"""Reads PTX text into statements. It knows the grammar, and nothing of what an instruction means.

A call becomes a copy of the function's body, with its arguments in local memory.
"""

import bisect
import re
from dataclasses import dataclass, field, replace

from tmabench.emulator.faults import Unsupported

_NAME = r"[A-Za-z_$%][\w$]*"
_PLACE = r"\d{1,9}[ \t]+\d{1,9}[ \t]+\d{1,9}"  # A file, a line and a column.
_CALLER = re.compile(r"@\[ ([^@\]]+:\d+):\d+ \]")  # Triton 3.6 names the outermost caller only in a comment.
_INLINE_ASSEMBLY = re.compile(r"// begin inline asm.*?(?:// end inline asm|\Z)", re.DOTALL)
_COMMENT = re.compile(r'"[^"\n]*"|//[^\n]*|/\*.*?\*/', re.DOTALL)
_FILE = re.compile(r'\.file\s+(\d{1,9})\s+"([^"\n]*)"')
_PIECE = re.compile(
    rf"\s*(?:(?P<brace>[{{}}])|\.loc\s+(?P<place>{_PLACE})(?:[^\n]*inlined_at\s+(?P<caller>{_PLACE}))?[^\n]*"
    rf"|(?P<label>{_NAME})\s*:(?!:)|(?P<statement>[^;]*);)"
)
_INSTRUCTION = re.compile(rf"(?:@\s*(!?\s*{_NAME})\s+)?([a-z][\w.:]*)(.*)", re.DOTALL)
_OPERAND = re.compile(r"\s*(\[[^\]]*\]|\{[^}]*\}|[^,\[\]{}]+)\s*(?:,|$)")
_ADDRESS = re.compile(r"\[\s*([\w$%]+)\s*(?:\+\s*(-?\s*\w+)\s*)?(?:,\s*\{([^}]*)\}\s*)?\]")
_REGISTERS = re.compile(r"\.reg\s*\.(pred|[bsuf]\d{1,2}|bf16|b?f16x2)\s+(.*)", re.DOTALL)
_REGISTER = re.compile(rf"\s*({_NAME})\s*(?:<\s*(\d{{1,9}})\s*>)?\s*")
_VARIABLE = re.compile(
    rf"\s*(?P<qualifiers>(?:\.\w+(?:\s+\d{{1,6}})?\s*)+?)\s(?P<name>{_NAME})\s*"
    r"(?P<array>\[\s*(?P<count>\d{0,9})\s*\])?\s*(?:=\s*\{?(?P<values>[^{}]*)\}?\s*)?"
)
_MODULE_VARIABLE = re.compile(r"^[ \t]*(?:\.(?:extern|visible|weak)\s+)*\.(?:shared|global|const)\b[^;]*", re.MULTILINE)
_CALL = re.compile(rf"\s*(?:\((?P<results>[^()]*)\)\s*,\s*)?(?P<name>{_NAME})\s*(?:,\s*\((?P<arguments>[^()]*)\))?\s*")
_INTEGER = re.compile(r"(-?)\s*(0[xX][0-9a-fA-F]{1,16}|0[bB][01]{1,64}|0[0-7]{0,22}|[1-9]\d{0,19})U?")

_MOST_STATEMENTS = 500_000
_RETURN = "<return>"  # The label at the end of an inlined function.


@dataclass(frozen=True)
class Address:
    base: str
    offset: int
    coordinates: tuple[str, ...] = ()


Operand = str | tuple[str, ...] | Address


@dataclass(eq=False)
class Scope:
    """What one pair of braces declares."""

    parent: "Scope | None"
    registers: dict[str, str] = field(default_factory=dict)  # Name to type.
    ranges: dict[str, tuple[int, str]] = field(default_factory=dict)  # `%r<9>`: prefix to count and type.
    labels: dict[str, int] = field(default_factory=dict)  # Name to the index of the statement that follows.
    tables: dict[str, tuple[str, ...]] = field(default_factory=dict)  # `.branchtargets`
    arguments: dict[str, str] = field(default_factory=dict)  # A call's `.param`, to its local variable.

    def chain(self) -> list["Scope"]:
        scopes = [self]
        while scopes[-1].parent:
            scopes.append(scopes[-1].parent)
        return scopes

    def argument(self, name: str) -> str | None:
        return next((scope.arguments[name] for scope in self.chain() if name in scope.arguments), None)

    def register_type(self, name: str) -> str | None:
        if name in self.registers:
            return self.registers[name]
        for split in range(max(len(name.rstrip("0123456789")), len(name) - 9), len(name)):
            count, type = self.ranges.get(name[:split], (0, ""))
            if int(name[split:]) < count:
                return type
        return None


@dataclass(frozen=True)
class Statement:
    line: int
    scope: Scope
    guard: str | None
    opcode: str
    operands: tuple[Operand, ...]


@dataclass(frozen=True)
class Variable:
    """A parameter, or a variable in memory. An `.extern` array has no size."""

    line: int
    name: str
    space: str
    alignment: int
    size_bytes: int
    contents: bytes = b""


@dataclass
class Entry:
    line: int
    parameters: list[Variable]
    directives: dict[str, tuple[int, ...]]
    variables: list[Variable]
    statements: list[Statement] = field(default_factory=list)
    sources: dict[int, str] = field(default_factory=dict)  # PTX line to the `file:line` that it was compiled from.


def integer(text: str) -> int | None:
    match = _INTEGER.fullmatch(text)
    if not match:
        return None
    digits = match[2]
    value = int(digits, 8) if digits.isdigit() and digits[0] == "0" else int(digits, 0)
    return -value if match[1] else value


def parse(ptx: str, name: str) -> Entry:
    return _Parser(ptx).entry(name)


class _Parser:
    def __init__(self, ptx: str) -> None:
        # Inside inline assembly, LLVM counts the assembly's own lines on from the source line.
        ptx = _INLINE_ASSEMBLY.sub(lambda block: re.sub(r"\.loc\s.*", "", block[0]), ptx)
        self.text = _COMMENT.sub(lambda m: m[0] if m[0][0] == '"' else " " + "\n" * m[0].count("\n"), ptx)
        self.newlines = [match.start() for match in re.finditer("\n", self.text)]
        self.lines = ptx.split("\n")
        self.outermost: dict[tuple[str, ...], str] = {}
        self.files = dict(_FILE.findall(self.text))

    def line(self, position: int) -> int:
        return bisect.bisect_left(self.newlines, position) + 1

    def source(self, loc: re.Match[str]) -> str:
        """`file:line`, and for an inlined function also the kernel's own line."""
        place = tuple(loc["place"].split())
        own = f"{self.files[place[0]]}:{place[1]}" if place[0] in self.files and place[1] != "0" else ""
        if loc["caller"]:
            caller = self.outermost.get(tuple(loc["caller"].split()), "")
        else:
            comment = _CALLER.search(self.lines[self.line(loc.start("place")) - 1])
            caller = comment[1] if comment else ""
        self.outermost[place] = caller or own
        return ", called from ".join(filter(None, (own, caller)))

    def entry(self, name: str) -> Entry:
        header = re.search(rf"\.entry\s+{re.escape(name)}(?![\w$])\s*(?:\(([^)]*)\))?([^{{]*)\{{", self.text)
        if not header:
            raise Unsupported(1, f"the PTX has no entry named {name}")
        line = self.line(header.start())
        parameters = [_variable(text, line) for text in (header[1] or "").split(",") if text.strip()]
        variables = [
            _variable(match[0], self.line(match.start()))
            for match in _MODULE_VARIABLE.finditer(self.text, 0, header.start())
        ]
        entry = Entry(line, parameters, _directives(header[2], line), variables)
        self.body(entry, header.end(), Scope(None), ())
        return entry

    def body(self, entry: Entry, position: int, root: Scope, callers: tuple[str, ...]) -> None:
        scope: Scope | None = root
        source = label = ""
        while scope:
            piece = _PIECE.match(self.text, position)
            if not piece:
                raise Unsupported(self.line(position), "the entry ends in the middle: a `;` or `}` is missing")
            position = piece.end()
            if piece["brace"]:
                scope = Scope(scope) if piece["brace"] == "{" else scope.parent
            elif piece["place"]:
                source = self.source(piece)
            elif piece["label"]:
                label = piece["label"]
                scope.labels[label] = len(entry.statements)
            elif text := piece["statement"].strip():
                line = self.line(piece.start("statement"))
                if text[0] == ".":
                    _declare(entry, scope, label, text, line)
                    continue
                entry.sources[line] = source
                match = _INSTRUCTION.fullmatch(text)
                if not match:
                    raise Unsupported(line, f"`{text[:60]}` is not an instruction")
                statement = Statement(line, scope, match[1], match[2], ())
                if match[2] in ("call", "call.uni"):
                    self.call(entry, statement, match[3], callers)
                elif callers and match[2] in ("ret", "ret.uni"):
                    entry.statements.append(replace(statement, opcode="bra", operands=(_RETURN,)))
                else:
                    entry.statements.append(_with_operands(statement, match[3].strip()))
        root.labels[_RETURN] = len(entry.statements)

    def call(self, entry: Entry, statement: Statement, text: str, callers: tuple[str, ...]) -> None:
        call, line = _CALL.fullmatch(text), statement.line
        if not call:
            raise Unsupported(line, "only direct calls are emulated")
        name = call["name"]
        results, arguments = (
            [statement.scope.argument(each) or "" for each in _names(call[part] or "") if each]
            for part in ("results", "arguments")
        )
        if not all(results + arguments):
            raise Unsupported(line, "a call's arguments and results must be declared as `.param`")
        header = re.search(rf"\.func\s*(?:\(([^)]*)\))?\s*{re.escape(name)}\s*(?:\(([^)]*)\))?[\s.a-z]*\{{", self.text)
        if not header:
            entry.statements.append(replace(statement, opcode="call", operands=(name, *arguments)))
            return
        if name in callers or len(callers) > 32 or len(entry.statements) > _MOST_STATEMENTS:
            raise Unsupported(line, f"`{name}` is recursive, or too large to inline")
        formals = [_variable(text, line).name for part in header.groups("") for text in _names(part) if text]
        if len(formals) != len(results + arguments):
            raise Unsupported(line, f"the call doesn't match the declaration of `{name}`")
        root = Scope(None, arguments=dict(zip(formals, results + arguments, strict=True)))
        around = Scope(statement.scope)
        if guard := statement.guard:
            entry.statements.append(
                Statement(line, around, guard[1:] if guard[0] == "!" else f"!{guard}", "bra", (_RETURN,))
            )
        self.body(entry, header.end(), root, (*callers, name))
        around.labels[_RETURN] = len(entry.statements)


def _directives(text: str, line: int) -> dict[str, tuple[int, ...]]:
    known = ("reqntid", "maxntid", "maxnreg", "minnctapersm", "reqnctapercluster", "explicitcluster", "maxclusterrank")
    directives = {}
    for directive in filter(str.strip, text.split(".")):
        name, *values = directive.replace(",", " ").split() or [""]
        numbers = tuple(integer(value) or 0 for value in values)
        if name not in known or min(numbers, default=1) < 1 or bool(numbers) == (name == "explicitcluster"):
            raise Unsupported(line, f"the directive `.{directive.strip()}` is unknown or malformed")
        directives[name] = numbers
    return directives


def _declare(entry: Entry, scope: Scope, label: str, text: str, line: int) -> None:
    if registers := _REGISTERS.fullmatch(text):
        for declared in registers[2].split(","):
            register = _REGISTER.fullmatch(declared)
            if not register:
                raise Unsupported(line, f"`{declared.strip()}` is not a register's name")
            if register[2]:
                scope.ranges[register[1]] = (int(register[2]), registers[1])
            else:
                scope.registers[register[1]] = registers[1]
    elif text.startswith(".branchtargets"):
        scope.tables[label] = _names(text.removeprefix(".branchtargets"))
    elif text.startswith((".shared", ".local")):
        if (variable := _variable(text, line)) not in entry.variables:  # Each call of a function declares it again.
            entry.variables.append(variable)
    elif text.startswith(".param"):
        variable = _variable(text, line)
        local = scope.arguments[variable.name] = f"{variable.name}@{len(entry.variables)}"
        entry.variables.append(replace(variable, name=local, space="local"))
    elif not text.startswith(".pragma"):  # Pragmas only advise the assembler.
        raise Unsupported(line, f"the directive `{text.split()[0]}` is unknown")


def _variable(text: str, line: int) -> Variable:
    match = _VARIABLE.fullmatch(text)
    qualifiers = match["qualifiers"] if match else ""
    space = re.search(r"\.(param|shared|global|const|local)\b", qualifiers)
    bits = re.search(r"\.[bsuf](8|16|32|64)\b", qualifiers)
    if not (match and space and bits) or re.search(r"\.v\d", qualifiers):
        raise Unsupported(line, f"the declaration `{' '.join(text.split())}` can't be read")
    size = int(bits[1]) // 8
    aligned = re.search(r"\.align\s+(\d+)", qualifiers.split(".ptr")[0])  # After `.ptr` it is the pointee's.
    count = int(match["count"] or 0) if match["array"] else 1
    contents = b""
    for value in map(integer, _names(match["values"]) if match["values"] else ()):
        if value is None:
            raise Unsupported(line, f"only integers can initialise `{match['name']}`")
        contents += (value % 256**size).to_bytes(size, "little")
    alignment = max(int(aligned[1]) if aligned else 0, size)
    return Variable(line, match["name"], space[1], alignment, max(size * count, len(contents)), contents)


def _with_operands(statement: Statement, rest: str) -> Statement:
    line, scope, opcode = statement.line, statement.scope, statement.opcode
    position, operands = 0, []
    while position < len(rest):
        operand = _OPERAND.match(rest, position)
        if not operand:
            raise Unsupported(line, f"the operands `{rest[position:][:60]}` can't be read")
        operands.append(_operand(operand[1].strip(), line))
        position = operand.end()
    for index, each in enumerate(operands if ".param" in opcode else ()):
        if isinstance(each, Address) and (local := scope.argument(each.base)):
            operands[index], opcode = replace(each, base=local), re.sub(r"\.param(::func)?", ".local", opcode)
    return Statement(line, scope, statement.guard, opcode, tuple(operands))


def _operand(text: str, line: int) -> Operand:
    if text.startswith("{"):
        return _names(text[1:-1])
    if not text.startswith("["):
        return text
    address = _ADDRESS.fullmatch(text)
    offset = integer(address[2] or "0") if address else None
    if not address or offset is None or not -(2**31) <= offset < 2**32:
        raise Unsupported(line, f"the address `{text}` can't be read")
    return Address(address[1], offset, _names(address[3]) if address[3] else ())


def _names(text: str) -> tuple[str, ...]:
    return tuple(name.strip() for name in text.split(","))
