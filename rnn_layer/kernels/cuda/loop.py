"""The time loop as one persistent launch, with the recurrence and the linear scan as its endings.

A block keeps the weights of N units on the chip, and takes M rows through all of time. K is H
rounded up. If N is less than K, the blocks that share rows meet at a counter after every step.
"""

import triton
import triton.language as tl

from rnn_layer.kernels.cuda.elementary import activate, round_to_tf32, times_slope


@triton.jit(do_not_specialize=["steps", "rows", "first_row", "first_step", "last_step"])
def time_loop(
    Sent: tl.tensor,  # (T, B, H) what the next step multiplies by the weight: h, or before * y
    Kept: tl.tensor,  # (T, B, H) or None: g's output, or y
    State: tl.tensor,  # (B, H) the initial h or y, and afterwards the final one
    Entering: tl.tensor,  # (B, H) or None: the initial h in the working dtype
    Inputs: tl.tensor,
    Weight: tl.tensor,  # (H, H), a row for each unit that it feeds
    Leak: tl.tensor,
    After: tl.tensor,
    Before: tl.tensor,
    Lengths: tl.tensor,
    Resets: tl.tensor,
    Arrivals: tl.tensor,
    steps: int,
    rows: int,
    units: int,
    first_row: int,
    first_step: int,
    last_step: int,
    LINEAR: tl.constexpr,
    REVERSE: tl.constexpr,
    NONLINEARITY: tl.constexpr,
    TF32: tl.constexpr,
    NEGLIGIBLE: tl.constexpr,
    K: tl.constexpr,
    N: tl.constexpr,
    M: tl.constexpr,
) -> None:
    working: tl.constexpr = Sent.dtype.element_ty
    summed: tl.constexpr = State.dtype.element_ty
    k = tl.arange(0, K)
    n = tl.program_id(1) * N + tl.arange(0, N)[:, None]
    r = first_row + tl.program_id(0).to(tl.int64) * M + tl.arange(0, M)[None, :]
    inside = (n < units) & (r < rows)
    weight = tl.load(Weight + n * units + k[None, :], (n < units) & (k[None, :] < units), 0.0)
    if TF32:
        weight = round_to_tf32(weight)
    if Leak is not None:
        leak = tl.load(Leak + n, n < units, 1.0)
    length = tl.where(r < rows, steps, 0)
    if Lengths is not None:
        length = tl.load(Lengths + r, r < rows, 0).to(tl.int32)
    state = tl.load(State + r * units + n, inside, 0.0)
    sent = tl.zeros([N, M], summed)

    for step in range(first_step, last_step):
        t = steps - 1 - step if REVERSE else step
        t_before = t + 1 if REVERSE else t - 1
        at = (tl.cast(t, tl.int64) * rows + r) * units + n
        real = t < length
        wanted = real & (n < units)
        inputs = tl.load(Inputs + at, wanted, 0.0).to(summed)
        if Before is not None:
            before = tl.load(Before + at, wanted, 0.0).to(summed)

        follows = real & (step > 0) & (t_before < length)
        linked, fresh = follows, real & ~follows
        if Resets is not None:
            boundary = tl.cast(tl.maximum(t, t_before), tl.int64) * rows + r
            uncut = tl.load(Resets + boundary, follows if REVERSE or LINEAR else real, 0) == 0
            linked, fresh = linked & uncut, fresh & uncut
        previous = tl.where(linked if LINEAR else linked | fresh, state, 0)

        if N == K:
            operand = (tl.where(linked, sent, 0) if LINEAR else previous).to(working)
        else:
            # The launch is cooperative, so every block is running and this wait ends.
            counter = Arrivals + tl.program_id(0) * 32
            while tl.atomic_add(counter, 0, sem="acquire") < tl.cast(
                step, tl.int64
            ) * tl.num_programs(1):
                pass
            source, known = Sent + (tl.cast(t_before, tl.int64) * rows + r) * units, linked
            if Entering is not None:
                source, known = tl.where(linked, source, Entering + r * units), linked | fresh
            operand = tl.load(
                source + k[:, None], known & (k[:, None] < units), 0.0, cache_modifier=".cg"
            )
        if M == 1:
            product = tl.sum(weight.to(summed) * tl.reshape(operand, [1, K]).to(summed), 1)[:, None]
        elif TF32:
            product = tl.dot(weight, round_to_tf32(operand), input_precision="tf32")
        else:
            product = tl.dot(weight, operand, input_precision="ieee")

        if LINEAR:  # y = u + (1 - leak) y_prev + after ((before y_prev) W)
            if After is not None:
                product *= tl.load(After + at, wanted, 0.0).to(summed)
            if Leak is not None:
                product += (1 - leak) * previous
            kept = inputs + tl.where(linked, product, tl.where(fresh, state, 0))
            kept = tl.where(tl.abs(kept) < NEGLIGIBLE, 0, kept)
            sent, following = kept, kept
            if Before is not None:
                sent = times_slope(sent, before, NONLINEARITY)
            if Leak is not None and NONLINEARITY != "given":
                sent *= leak
        else:  # h = (1 - leak) p + leak g(drive + W p)
            kept = activate(inputs + product, NONLINEARITY)
            sent = kept
            if Leak is not None:
                sent = (1 - leak) * previous + leak * kept
            following = sent
        state, sent = tl.where(wanted, following, state), tl.where(wanted, sent, 0)
        tl.store(Sent + at, sent.to(working), inside)
        if Kept is not None:
            tl.store(Kept + at, tl.where(wanted, kept, 0).to(working), inside)
        if N != K:
            tl.debug_barrier()  # every thread's store comes before the block's release
            tl.atomic_add(Arrivals + tl.program_id(0) * 32, 1, sem="release")
    tl.store(State + r * units + n, state, inside)
