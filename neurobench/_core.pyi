"""The Rust kernels. Results are written in place; bfloat16 arrays are passed as uint16."""

from typing import Any, TypeAlias

from numpy.typing import NDArray

_Array: TypeAlias = NDArray[Any]

CHUNK: int
ROWS: int

def scan_forward(decay: _Array, update: _Array, initial: _Array, states: _Array, threads: int) -> None: ...
def scan_backward(
    decay: _Array,
    initial: _Array,
    states: _Array,
    grad_states: _Array,
    grad_decay: _Array,
    grad_update: _Array,
    grad_initial: _Array,
    threads: int,
) -> None: ...
def bank_forward(
    projected: _Array,
    parameters: _Array,
    reset: _Array,
    probability: float,
    seed: _Array,
    initial: _Array,
    hidden: _Array,
    checkpoints: _Array,
    last: _Array,
    threads: int,
) -> None: ...
def bank_gates(projected: _Array, parameters: _Array, reset: _Array, gates: _Array, threads: int) -> None: ...
def bank_backward(
    projected: _Array,
    parameters: _Array,
    reset: _Array,
    probability: float,
    seed: _Array,
    checkpoints: _Array,
    grad_hidden: _Array,
    grad_last: _Array,
    grad_projected: _Array,
    grad_parameters: _Array,
    grad_initial: _Array,
    threads: int,
) -> None: ...
def attention_forward(
    query: _Array,
    key: _Array,
    value: _Array,
    reach: _Array,
    window: int,
    probability: float,
    seed: _Array,
    output: _Array,
    normaliser: _Array,
    threads: int,
) -> None: ...
def attention_backward(
    query: _Array,
    key: _Array,
    value: _Array,
    reach: _Array,
    window: int,
    probability: float,
    seed: _Array,
    output: _Array,
    normaliser: _Array,
    grad: _Array,
    to_query: _Array,
    to_key: _Array,
    to_value: _Array,
    threads: int,
) -> None: ...
def synaptic_forward(
    query: _Array,
    key: _Array,
    value: _Array,
    reach: _Array,
    window: int,
    probability: float,
    seed: _Array,
    kinetics: _Array,
    noisy: _Array,
    lateral_gain: _Array,
    options: tuple[int, int, int, float],
    state: _Array,
    output: _Array,
    normaliser: _Array,
    record: _Array,
    threads: int,
) -> None: ...
def synaptic_backward(
    query: _Array,
    key: _Array,
    value: _Array,
    reach: _Array,
    window: int,
    probability: float,
    seed: _Array,
    kinetics: _Array,
    noisy: _Array,
    lateral_gain: _Array,
    options: tuple[int, int, int, float],
    state: _Array,
    learn: bool,
    output: _Array,
    normaliser: _Array,
    grad: _Array,
    to_query: _Array,
    to_key: _Array,
    to_value: _Array,
    to_kinetics: _Array,
    threads: int,
) -> None: ...
def latch_forward(
    output: _Array,
    tokens: _Array,
    options: tuple[float, float, float, bool],
    state: _Array,
    gain: _Array,
    record: _Array,
    threads: int,
) -> None: ...
def one_row(x: _Array, weight: _Array, out: _Array, threads: int) -> None: ...
def copy_to_rows(matrix: _Array, out: _Array, threads: int) -> None: ...
def norm_forward(x: _Array, weight: _Array, epsilon: float, out: _Array, threads: int) -> None: ...
def norm_backward(
    x: _Array, weight: _Array, epsilon: float, grad: _Array, to_x: _Array, to_weight: _Array, threads: int
) -> None: ...
def rotate(x: _Array, cos: _Array, sin: _Array, turn: tuple[int, float], out: _Array, threads: int) -> None: ...
def cross_entropy(targets: _Array, logits: _Array, losses: _Array, threads: int) -> None: ...
def activate(
    projected: _Array, parts: int, probability: float, seed: _Array, grad: _Array | None, out: _Array, threads: int
) -> None: ...
def drop_out(input: _Array, probability: float, seed: _Array, output: _Array, threads: int) -> None: ...
def route_choose(logits: _Array, count: int, chosen: _Array, threads: int) -> None: ...
def route_sort(chosen: _Array, block: int, place: _Array, source: _Array, offsets: _Array, threads: int) -> None: ...
def route_spread(tokens: _Array, gates: _Array, source: _Array, rows: _Array, threads: int) -> None: ...
def route_collect(rows: _Array, gates: _Array, place: _Array, tokens: _Array, threads: int) -> None: ...
def grouped_forward(rows: _Array, weights: _Array, offsets: _Array, output: _Array, threads: int) -> None: ...
def grouped_backward(grad: _Array, rows: _Array, offsets: _Array, output: _Array, threads: int) -> None: ...
def route_dots(tokens: _Array, rows: _Array, place: _Array, products: _Array, threads: int) -> None: ...
def store_forward(
    query: _Array,
    key: _Array,
    value: _Array,
    log_decay: _Array,
    initial: _Array,
    reset: _Array,
    active: _Array,
    read: _Array,
    last: _Array,
    threads: int,
) -> None: ...
def store_backward(
    query: _Array,
    key: _Array,
    value: _Array,
    log_decay: _Array,
    initial: _Array,
    reset: _Array,
    active: _Array,
    grad: _Array,
    to_query: _Array,
    to_key: _Array,
    to_value: _Array,
    to_decay: _Array,
    threads: int,
) -> None: ...
