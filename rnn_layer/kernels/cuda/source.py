"""Print a program's nodes as Triton source, and make a kernel of that."""

import functools
import hashlib
import linecache
import textwrap
from collections.abc import Iterable
from typing import Any

import triton
import triton.language as tl

from rnn_layer.kernels.cuda import elementary
from rnn_layer.programs.program import Program

EXPRESSIONS = {
    **{
        op: f"{{}} {sign} {{}}"
        for op, sign in {"add": "+", "sub": "-", "mul": "*", "div": "/"}.items()
    },
    **{
        op: f"({{}} {sign} {{}}).to(summed)"
        for op, sign in {"lt": "<", "le": "<=", "eq": "==", "ne": "!="}.items()
    },
    **{op: f"tl.{op}({{}})" for op in ["abs", "sqrt", "exp", "log", "sin", "cos", "erf", "floor"]},
    **{op: f"{op}({{}})" for op in ["expm1", "log1p", "tanh", "sigmoid", "softplus"]},
    "fma": "{} * {} + {}",
    "moderate_log": "tl.log({})",
    "neg": "-{}",
    "relu": "tl.where({0} < 0, 0, {0})",
    "trunc": "tl.where({0} < 0, tl.ceil({0}), tl.floor({0}))",
    "select": "tl.where({} != 0, {}, {})",
    "flush": "tl.where(tl.abs({0}) < NEGLIGIBLE, 0, {0})",
    "spread": "{}",
}


def assignments(program: Program, nodes: Iterable[int], special: dict[str, str]) -> list[str]:
    """Node i becomes the variable vi. `special` has expressions of a node's detail, by op."""
    lines = []
    for i in nodes:
        op, width, arguments, detail = program.nodes[i]
        if op == "literal":
            expression = f"tl.full([1], float('{detail}'), summed)"
        elif op in special:
            expression = special[op].format(k=detail, units=special["wide"] if width > 1 else "0")
        else:
            expression = EXPRESSIONS[op].format(*(f"v{a}" for a in arguments))
        lines.append(f"v{i} = {expression}")
    return lines


def input_parameters(program: Program) -> list[str]:
    """Each sequence comes with its width, and each constant with its stride for the rows."""
    forms = {
        "sequence": "Sequence{0}, width{0}: tl.constexpr,",
        "constant": "Constant{0}, by_row{0},",
    }
    return [
        form.format(k)
        for kind, form in forms.items()
        for k in sorted(node.detail for node in program.nodes if node.op == kind)
    ]


def filled(template: str, **parts: Iterable[str]) -> str:
    """Put each part's lines in place of the comment that names it, as in `# <inputs>`."""
    lines = []
    for line in template.splitlines():
        indent, _, name = line.partition("# <")
        found = "\n".join(parts[name.removesuffix(">")]) if name else None
        lines.append(line if found is None else textwrap.indent(found, indent))
    return "\n".join(lines) + "\n"


@functools.cache
def kernel(source: str, name: str) -> Any:
    # Triton reads a kernel's source as `inspect` does.
    file = f"<rnn_layer {hashlib.sha256(source.encode()).hexdigest()[:16]}>"
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    names = {**vars(elementary), "triton": triton, "tl": tl, "__name__": __name__}
    exec(compile(source, file, "exec"), names)
    return names[name]
