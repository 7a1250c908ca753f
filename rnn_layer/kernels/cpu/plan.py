"""Lay a program's stages out as the tables that the time loop reads. It suits any T and B."""

import array
import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from rnn_layer.kernels.cpu import loop, sweeps
from rnn_layer.kernels.cpu.simd import LINE_BYTES, TILE_VECTORS, VECTOR_BYTES
from rnn_layer.programs import stages
from rnn_layer.programs.program import Program
from rnn_layer.programs.stages import Slot, Sweep, Transfer

PANEL_BYTES = VECTOR_BYTES * TILE_VECTORS
SWEEP_WORK = 64  # what one unit of a sweep costs, in multiply-adds of a product
MOST_THIN_COLUMNS = 4
MOST_SHORT_UNITS = 256
OPERANDS = "sequence", "constant", "keys", "matrix", "initial", "final", "output", "total"
_KINDS = {"home": loop.HOME, "carry": loop.CARRY, "next": loop.CARRY, "total": loop.TOTAL}
_HOMES, _KEYED = ("carry", "next", "home"), ("uniform", "one_hot")


def rounded_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


class Matrix(NamedTuple):
    """A matrix, as a product reads it."""

    number: int
    transposed: bool
    depth: int
    width: int
    is_thin: bool  # so that it is never packed


class Plan:
    """A call's operands come in the order of OPERANDS."""

    def __init__(self, program: Program, itemsize: int) -> None:
        self.program, self.itemsize = program, itemsize
        self._list_operands()
        self._sites: dict[Slot, int] = {}
        self._homes: dict[tuple[int, int], int] = {}
        self._panels: dict[int, int] = {}
        self._alive: list[array.array[int]] = []
        self.panel_bytes = self.home_bytes = 0

        found = stages.stages(program)
        table = self._stages(found)
        work = [stage.width * (stage.depth or SWEEP_WORK) for stage in table]
        self.work, self.overwrites = sum(work), stages.overwrites(program, found)
        self.weights = sum(matrix.depth * matrix.width for matrix in self.matrices)
        self.depth = max((matrix.depth for matrix in self.matrices), default=0)
        self.shareable_panels, streamed = 0, []
        if products := [i for i, stage in enumerate(table) if stage.kind == loop.PRODUCT]:
            largest = max(products, key=work.__getitem__)
            width, table[largest] = table[largest].width, table[largest]._replace(prefetches=1)
            streamed = [
                s for area in ("sequence", "output") for s in self._spans(area) if s.width == width
            ]
            if not any(node.op in ("sum", "max", "gather", "scatter") for node in program.nodes):
                self.shareable_panels = width * itemsize // PANEL_BYTES

        groups = self._spans("carry"), self._spans("output"), self._spans("total"), streamed
        spans, sites = [*itertools.chain(*groups)], [self._locate(slot) for slot in self._sites]
        # An odd number of lines, or the rows of a tile would share a few cache sets.
        self.home_bytes |= LINE_BYTES
        swept = sum(span.width for span in groups[1]) * itemsize
        self.row_bytes = self.home_bytes // 2 + swept  # roughly, what a row needs of the cache
        self.rounded_bytes, self.site_count = (
            rounded_up(self.depth * itemsize, PANEL_BYTES),
            len(sites),
        )
        self.header = (
            *(self._table(table), self._table(sites), self._table(spans), len(table), len(sites)),
            *itertools.accumulate(map(len, groups)),
            *(self.home_bytes, self.rounded_bytes // itemsize),
        )

    def _list_operands(self) -> None:
        program, nodes = self.program, self.program.nodes
        inputs = sorted(
            {(node.op, node.detail, node.width) for node in nodes if node.op in OPERANDS}
        )
        self.widths = {
            kind: [w for op, _, w in inputs if op == kind] for kind in ("sequence", "constant")
        }
        results = {"final": program.carries, "output": program.outputs, "total": program.totals}
        self.widths |= {kind: program.widths(group) for kind, group in results.items()}
        sizes = {
            n.detail: (nodes[n.arguments[0]].width, n.width) for n in nodes if n.op == "product"
        }
        self.matrices = [
            Matrix(
                k,
                transposed,
                depth,
                width,
                width <= MOST_THIN_COLUMNS and depth * self.itemsize >= PANEL_BYTES,
            )
            for (k, transposed), (depth, width) in sizes.items()
        ]
        counts = {kind: len(widths) for kind, widths in self.widths.items()}
        counts |= {"keys": program.reads_keys, "matrix": len(sizes), "initial": counts["final"]}
        starts = itertools.accumulate((counts[kind] for kind in OPERANDS), initial=0)
        self._first = dict(zip(OPERANDS, starts, strict=False))

    def _stages(self, found: list[Sweep | Transfer]) -> list[loop.Stage]:
        codes = tuple(self._code(stage) for stage in found if isinstance(stage, Sweep))
        addresses = iter(sweeps.compile_sweeps(codes, self.itemsize == 8))
        across = [self._read_across(stage) for stage in found]
        # A thread must not begin to overwrite a carry that another still reads.
        guards_carries = any(slot.area == "carry" for slots in across for slot in slots)
        table = []
        for k, stage in enumerate(found):
            meets = bool(across[k]) or (k == 0 and guards_carries)
            if isinstance(stage, Transfer):
                table.append(self._transfer(stage)._replace(meets=meets))
            else:
                table.append(loop.Stage(loop.SWEEP, stage.width, meets, next(addresses)))
        return table

    def _table(self, records: Iterable[Sequence[int]]) -> int:
        self._alive.append(array.array("q", itertools.chain.from_iterable(records)))
        return self._alive[-1].buffer_info()[0]

    def _site(self, slot: Slot) -> int:
        return self._sites.setdefault(slot, len(self._sites))

    def _spans(self, area: str) -> list[loop.Span]:
        ends = "final" if area == "carry" else area
        return [
            loop.Span(
                self._site(Slot(area, k)), width, self._first["initial"] + k, self._first[ends] + k
            )
            for k, width in enumerate(self.widths[ends])
        ]

    def _width(self, slot: Slot) -> int:
        """Of the whole area."""
        if slot.area == "home":
            return self.program.nodes[slot.number].width
        return self.widths["final" if slot.area in _HOMES else slot.area][slot.number]

    def _locate(self, slot: Slot) -> loop.Site:
        offset, kind = slot.offset * self.itemsize, _KINDS.get(slot.area)
        if kind is None:
            return loop.Site(self._first[slot.area] + slot.number, offset, 0)
        half = rounded_up(self._width(slot) * self.itemsize, LINE_BYTES)
        if (kind, slot.number) not in self._homes:
            self._homes[kind, slot.number] = self.home_bytes
            self.home_bytes += 2 * half  # a total, in float64, may need both halves at once
        offset += self._homes[kind, slot.number]
        if slot.area == "next":
            return loop.Site(-1, offset + half, -half, kind)
        return loop.Site(-1, offset, 0 if kind == loop.TOTAL else half, kind)

    def _read_across(self, stage: Sweep | Transfer) -> list[Slot]:
        """What a stage reads that, with units split, other threads may have written."""
        if isinstance(stage, Transfer):
            read = [stage.source]
        else:
            nodes, carries = self.program.nodes, self.program.carries
            read = [
                slot
                for i, slot in stage.loads.items()
                if self._width(slot) != stage.width
                or nodes[i].op in ("cat", "slice")
                or (slot.area == "carry" and nodes[carries[slot.number]].op == "cat")
            ]
        return [slot for slot in read if slot.area not in ("sequence", "constant")]

    def _transfer(self, stage: Transfer) -> loop.Stage:
        op, width, (operand,), detail = self.program.nodes[stage.node]
        depth = self.program.nodes[operand].width
        ends = {
            "depth": depth,
            "source": self._site(stage.source),
            "target": self._site(stage.target),
        }
        if op != "product":
            kind = loop.GATHER if op == "gather" else loop.SCATTER
            return loop.Stage(kind, width, 0, self._table([detail]), **ends)
        number = [matrix[:2] for matrix in self.matrices].index(detail)
        packs = number not in self._panels and not self.matrices[number].is_thin
        if packs:
            self._panels[number] = self.panel_bytes // self.itemsize
            self.panel_bytes += rounded_up(width * self.itemsize, PANEL_BYTES) * depth
        return loop.Stage(
            loop.PRODUCT,
            width,
            0,
            **ends,
            matrix=self._first["matrix"] + number,
            panels=self._panels.get(number, -1),
            packs=packs,
            reads_carry=stage.source.area == "carry",
            serves_carries=stages.serves_only_carries(self.program, stage.node),
        )

    def _code(self, sweep: Sweep) -> sweeps.Code:
        nodes, numbers = (
            self.program.nodes,
            {i: k for k, i in enumerate((*sweep.loads, *sweep.nodes))},
        )
        lines = [
            sweeps.Line("load", nodes[i].width > 1, (), self._site(slot))
            for i, slot in sweep.loads.items()
        ]
        for op, width, arguments, detail in (nodes[i] for i in sweep.nodes):
            detail = (self._site(Slot("keys", 0)), detail or 0) if op in _KEYED else detail
            lines.append(sweeps.Line(op, width > 1, tuple(numbers[a] for a in arguments), detail))

        def kind(i: int, slot: Slot) -> str:
            if slot.area in _HOMES and self._width(slot) == nodes[i].width:
                return "padded"
            return "total" if slot.area == "total" else "exact"

        stores = (
            sweeps.Store(numbers[i], self._site(slot), kind(i, slot)) for i, slot in sweep.stores
        )
        return sweeps.Code(tuple(lines), tuple(stores), sweep.width <= MOST_SHORT_UNITS)


plan = functools.lru_cache(1024)(Plan)
