from collections.abc import Callable, Sequence
from enum import Enum
from os import PathLike
from pathlib import Path

import torch
from torch import Tensor
from torch.distributed import Store

SEES_POINTERS: bool

class Error(RuntimeError): ...
class PlacementError(Error): ...
class RankError(Error): ...
class CheckpointError(Error): ...

class World:
    rank: int
    size: int
    local_rank: int
    device: torch.device
    store: Store
    advice: str
    shares_devices: bool
    failed: bool
    interface: str
    overdue: bool
    def barrier(self, timeout: float | None, /) -> None: ...
    def any(self, flag: bool, timeout: float | None, /) -> bool: ...
    def run_once(self, work: Callable[[], None], per_node: bool, timeout: float, /) -> None: ...
    def broadcast(self, call: str, timeout: float, value: str, /) -> str: ...
    def preempted(self) -> bool: ...
    def launching_init(self) -> None: ...
    def poll(self) -> None: ...
    def blame(self, symptom: str, /) -> None: ...
    def note_location(self, line: str, /) -> None: ...
    def note_exiting(self) -> None: ...
    def fail(self, cause: str, /) -> None: ...

class StepResult:
    applied: bool
    grad_norm: float
    loss_scale: float

class Memory:
    parameters: int
    gradients: int
    optimizer: int
    scratch: int
    total: int
    host: int
    def __add__(self, other: Memory, /) -> Memory: ...

class BucketSummary:
    parameters: str
    bytes: int
    communication_ms: float
    exposed_ms: float

class Summary:
    steps: int
    step_ms: float
    compute_ms: float
    communication_ms: float
    exposed_ms: float
    overlap: float
    reduce_overlap: float
    wire_ms: float
    peer_wait_ms: float
    bandwidth: float
    slowest_rank: int
    buckets: list[BucketSummary]
    advice: list[str]
    copy_ms: float
    copy_overlap: float
    uploaded_bytes: float
    downloaded_bytes: float
    def table(self) -> str: ...

class Profile:
    def summary(self) -> Summary: ...
    def write_trace(self, file: str | PathLike[str], /) -> None: ...
    def write_html(self, file: str | PathLike[str], /) -> None: ...

def lend(values: list[tuple[Tensor, Tensor]], work: Callable[[], None], /) -> None: ...

class Algorithm(Enum):
    sgd = 0
    adam = 1
    adamw = 2

class Hyper:
    algorithm: Algorithm
    lr: float
    weight_decay: float
    beta1: float
    beta2: float
    eps: float
    momentum: float
    dampening: float
    nesterov: bool
    maximize: bool

class Options:
    stage: int
    precision: str
    max_grad_norm: float | None
    bucket_bytes: int
    overlap: str
    timeout: float
    ignore: list[str]
    rank_local: list[str]
    audit_steps: int
    reduce_in_fp32: bool
    state_bits: int
    gradient_bits: int
    uneven: bool
    offload: str
    cache_bytes: int
    quantize: str
    unquantized: list[str]
    weights: str | PathLike[str]
    more_weights: Sequence[str | PathLike[str]]
    init: Callable[[str, Tensor], None] | None
    @property
    def shards_weights(self) -> bool: ...

class ForwardScope:
    def close(self) -> None: ...

class Engine:
    max_grad_norm: float | None
    last: bool
    def __init__(
        self, model: object, optimizers: Sequence[object], world: World, options: Options, /
    ) -> None: ...
    def begin_forward(self) -> ForwardScope: ...
    def place(self, tensor: Tensor, field: str, /) -> Tensor: ...
    def backward(
        self,
        loss: Tensor,
        last: bool,
        weight: float | None,
        differentiate: Callable[[Tensor | None], None],
        /,
    ) -> None: ...
    def step(self, optimizer: int | None, expects_overflow: bool, /) -> StepResult: ...
    def note(self, message: str, placement: bool, /) -> None: ...
    def whole_state(self, optimizer: int, /) -> list[tuple[Tensor, int, str, dict[str, Tensor]]]: ...
    def master_weights(self) -> list[tuple[str, Tensor]]: ...
    def rule(self, optimizer: int, /) -> str: ...
    def memory(self) -> Memory: ...
    def quantized(self) -> list[str]: ...
    def start_profile(self) -> None: ...
    def finish_profile(self) -> Profile: ...
    def abandon_profile(self) -> None: ...
    def wait_for_parameters(self) -> None: ...
    def drain(self) -> None: ...
    def ignore(self, tensor: Tensor, /) -> None: ...

def ignore_preemption() -> None: ...
def join(devices: str, share: bool, timeout: float, group: tuple[Store, int, int] | None, /) -> World: ...
def estimate(
    count: int,
    ranks: int,
    stage: int,
    precision: str,
    bucket_bytes: int,
    trainable: float,
    offload: str,
    cache_bytes: int,
    ranks_per_host: int,
    on_cpu: bool,
    quantize: str,
    state_bits: int,
    gradient_bits: int,
    /,
) -> Memory: ...

class ModelTensors: ...

class Breakdown:
    weights: int
    gradients: int
    state: int
    scratch: int
    activations: int
    allowance: int
    host: int
    peak: int
    needed: int
    def text(self) -> str: ...

class Candidate:
    pass_index: int
    bytes: Breakdown
    rounds: bool
    arguments: str

class FitQuestion:
    memory: int
    host_memory: int
    allowance: int | None
    keeps_stage: bool
    keeps_offload: bool
    def __init__(
        self,
        options: Options,
        ranks: int,
        ranks_per_host: int,
        rule: str,
        moments: float,
        temporaries: float,
        /,
    ) -> None: ...
    def add_pass(
        self,
        models: list[ModelTensors],
        precision: str,
        activations: int,
        flops: float,
        checkpointing: str,
        /,
    ) -> None: ...
    def present(self) -> Candidate: ...
    def with_activations(self, candidate: Candidate, activations: int, /) -> Candidate: ...
    def fits(self, candidate: Candidate, /) -> bool: ...
    def candidates(self) -> list[Candidate]: ...
    def best(self) -> Candidate: ...
    def bars(self) -> list[str]: ...
    def changes(self, candidate: Candidate, /) -> str: ...

def survey(model: object, options: Options, /) -> tuple[ModelTensors, list[tuple[Tensor, torch.dtype]]]: ...
def bytes_text(count: float, /) -> str: ...
def table_text(rows: list[list[str]], /) -> str: ...
def linear(input: Tensor, weight: Tensor, bias: Tensor | None, /) -> Tensor: ...
def memory_advice() -> list[str]: ...
def is_under(name: str, paths: list[str], /) -> bool: ...
def parse_bytes(name: str, text: str, /) -> int: ...

class Payload:
    json: str
    tensors: dict[str, Tensor]
    def __init__(self, json: str, tensors: dict[str, Tensor], /) -> None: ...

class UserState:
    extra: Payload
    module_states: dict[str, Payload]
    refusal: str

class SaveRequest:
    def __init__(self, user: UserState, frozen: bool, wait: bool, /) -> None: ...

class ExportForm:
    def __init__(self, max_shard_bytes: int, folder_files: Callable[[], dict[str, str]], /) -> None: ...

class LazyTensor:
    readable: bool
    def __init__(self, like: Tensor, read: Callable[[], Tensor], /) -> None: ...
    def on_meta(self) -> Tensor: ...
    def read(self) -> Tensor: ...

class StateDict:
    tensors: dict[str, LazyTensor]
    as_in_memory: bool
    def scales(self) -> list[str]: ...

def source_path(typed: str | PathLike[str], /) -> Path: ...
def is_checkpoint(source: Path, /) -> bool: ...
def read_index(index: Path, /) -> dict[str, str]: ...
def read_json(file: Path, /) -> str: ...
def read_state_dict(source: Path, masters: bool, /) -> StateDict: ...
def before_reading(storage: torch.UntypedStorage, /) -> None: ...
def expect_unseen_code() -> None: ...
def set_saving(saving: bool) -> None: ...
def wait_for_gathers() -> None: ...
def before_const_pointer(tensor: Tensor) -> None: ...
def weight_identity(storage: torch.UntypedStorage, /) -> int: ...
def expect_compiled_code() -> None: ...
def is_trained(tensor: Tensor, /) -> bool: ...
def names_matching(names: list[str], path: str, /) -> list[str]: ...

class WeightsRequest:
    def __init__(
        self, strict: bool, open: Callable[[], StateDict], module_state_keys: list[str], /
    ) -> None: ...

class LoadedWeights:
    missing_keys: list[str]
    unexpected_keys: list[str]
    module_states: dict[str, Payload]

class BackgroundSave:
    def wait(self) -> None: ...
    def join(self) -> None: ...

def save(engine: Engine, folder: str | PathLike[str], request: SaveRequest, /) -> BackgroundSave | None: ...
def load(engine: Engine, folder: str | PathLike[str], module_state_keys: list[str], /) -> UserState: ...
def export_weights(
    engine: Engine, target: str | PathLike[str], user: UserState, form: ExportForm, /
) -> None: ...
def load_weights(model: object, source: str | PathLike[str], request: WeightsRequest, /) -> LoadedWeights: ...
def read_extra(folder: str | PathLike[str], /) -> Payload: ...
def write_weights(weights: dict[str, Tensor], file: str | PathLike[str], /) -> None: ...
