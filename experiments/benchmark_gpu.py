"""Forward plus backward on a GPU: the Triton back end against cuDNN and a compiled head."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn.utils.rnn import pack_padded_sequence

from experiments import benchmark_head, timing
from rnn_layer import convert, use_backend

SHAPES = [
    (784, 16, 1, 64),
    (1024, 32, 32, 128),
    (512, 64, 64, 256),
    (256, 32, 128, 512),
    (256, 32, 256, 1024),
    (256, 256, 128, 512),
    (8, 32, 64, 256),
    (64, 32, 256, 2048),
]
DTYPES = torch.float32, torch.float16, torch.bfloat16


def milliseconds(run: Callable[[], Any], graphed: bool = False) -> float:
    from triton import testing

    return (testing.do_bench_cudagraph if graphed else testing.do_bench)(run, return_mode="median")


def layer_rows(
    dtype: torch.dtype, steps: int, rows: int, inputs: int, units: int
) -> Iterator[list[Any]]:
    x, lengths = torch.randn(steps, rows, inputs, dtype=dtype), torch.randint(1, steps + 1, (rows,))
    packed = pack_padded_sequence(x, lengths.cpu(), enforce_sorted=False)
    for way in "graph", "eager", "ragged", "two bidirectional layers":
        deep = way.startswith("two")
        stock = torch.nn.RNN(inputs, units, 1 + deep, bidirectional=deep, dtype=dtype)
        ours = convert(copy.deepcopy(stock))
        forwards = {ours: lambda m=ours: m(x)[0], stock: lambda m=stock: m(x)[0]}
        if way == "ragged":
            forwards = {
                ours: lambda m=ours: m(x, lengths=lengths)[0],
                stock: lambda m=stock: m(packed)[0].data,
            }
        mine, cudnn = (
            milliseconds(timing.gradients(*pair), way == "graph") for pair in forwards.items()
        )
        yield [f"{steps}, {rows}, {inputs}, {units}", dtype, way, mine, cudnn, cudnn / mine]


def head_row(shape: tuple[int, int, int]) -> list[Any]:
    row: list[Any] = [shape]
    for peer in None, torch.compile(benchmark_head.stock_loss, dynamic=False):
        run = torch.autocast("cuda", torch.bfloat16)(benchmark_head.prepare(*shape, peer))
        row.append(milliseconds(run))
        torch.cuda.reset_peak_memory_stats()
        run()
        row.append((torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()) / 1e6)
    return row


def main() -> None:
    parser = timing.options(__doc__)
    parser.add_argument(
        "--exact", action="store_true", help="leave TF32 to cuDNN alone, as the defaults do"
    )
    torch.set_float32_matmul_precision("highest" if parser.parse_args().exact else "high")
    if not torch.cuda.is_available():
        parser.error("there is no GPU")
    with torch.device("cuda"), use_backend("triton"):
        rows = (row for dtype in DTYPES for shape in SHAPES for row in layer_rows(dtype, *shape))
        timing.print_table(
            ["T, B, I, H", "dtype", "way", "rnn-layer, ms", "cuDNN, ms", "ratio"], rows
        )
        heads = map(head_row, [(16_384, 256, 10_000), (16_384, 512, 50_257)])
        timing.print_table(["N, H, V", "rnn-layer, ms", "MB", "compiled, ms", "MB"], heads)


if __name__ == "__main__":
    main()
