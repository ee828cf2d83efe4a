"""The results, in the shape that `--json` writes. docs/compare.md explains the fields."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from scorer.commands.outputs import CHECKSUM

Array = NDArray[Any]
Interval = tuple[float, float]


@dataclass(frozen=True)
class Estimate:
    value: float
    interval: Interval | None  # None where there is too little data for one

    def exp(self) -> "Estimate":
        with np.errstate(over="ignore"):
            value, *ends = np.exp([self.value, *(self.interval or ())]).tolist()
        return Estimate(value, (ends[0], ends[1]) if ends else None)


@dataclass(frozen=True)
class Divergence:
    mean: float
    interval: Interval | None
    median: float
    p90: float
    p99: float
    p999: float
    max: float


@dataclass(frozen=True)
class Change:
    """The candidate's probability of the true token minus the reference's."""

    mean: float
    interval: Interval | None
    rms: float
    p1: float
    p99: float


@dataclass(frozen=True)
class FileResult:
    name: str
    tokens: int
    kl: Divergence | None
    top_agreement: Estimate
    perplexity_ratio: Estimate


@dataclass(frozen=True)
class PositionResult:
    """The tokens that have from `first` to `last` tokens of context."""

    first: int
    last: int
    tokens: int
    kl: Estimate


@dataclass(frozen=True)
class Difference:
    kind: str  # "tokens", "flags" or "template"
    message: str  # continues a sentence that starts with the candidate's name
    public_message: str  # the same, but it quotes nothing of the inputs


@dataclass(frozen=True)
class TokenizerCheck:
    checked: list[str]  # the kinds
    differences: list[Difference]


@dataclass(frozen=True)
class NoiseFloor:
    kl: float
    tokens: int
    is_upper_bound: bool  # it counts first predictions, as version 2 of a saved reference did


@dataclass(frozen=True)
class Guess:
    """One model's prediction at one position."""

    true_probability: float
    top_token: str
    top_probability: float


@dataclass(frozen=True)
class MovedToken:
    file: str
    kl: float
    before: str
    token: str
    after: str
    reference: Guess
    candidate: Guess


@dataclass(frozen=True)
class TaskResult:
    task: str
    groups: list[str]  # the requested groups that hold this task; each has its own entry too
    metric: str
    questions: int
    shots: int | None


@dataclass(frozen=True)
class Accuracy(TaskResult):
    accuracy: Estimate


@dataclass(frozen=True)
class Flips(Accuracy):
    right_to_wrong: int
    wrong_to_right: int
    changed: int  # includes changes from one wrong answer to another
    p_value: float | None


@dataclass(frozen=True)
class Measure(TaskResult):
    """A task's metric that is not a share of right answers."""

    value: Estimate
    difference: Estimate | None  # from the reference
    p_value: float | None


@dataclass
class ModelResult:
    name: str
    system_fingerprint: str | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    size_bytes: int | None = None
    bits_per_weight: float | None = None
    perplexity: Estimate | None = None
    engine: str | None = None
    error: str | None = None
    is_served: bool = False
    address: str | None = None  # of its server, if its name holds that
    has_chat_template: bool | None = None  # None unless chat templates were asked for
    task_metrics: list[Measure] = field(default_factory=list)


@dataclass
class ReferenceResult(ModelResult):
    llama_cpp_python: str = ""
    transformers: str | None = None
    tasks: list[Accuracy] = field(default_factory=list)


@dataclass
class Candidate(ModelResult):
    kl: Divergence | None = None
    top_agreement: Estimate | None = None
    perplexity_ratio: Estimate | None = None
    true_token_change: Change | None = None
    files: list[FileResult] = field(default_factory=list)
    tasks: list[Flips] = field(default_factory=list)
    moved_most: list[MovedToken] = field(default_factory=list)
    kl_without_first: float | None = None  # the same as `kl.mean`
    kl_percentiles: list[tuple[float, float]] = field(default_factory=list)
    kl_by_position: list[PositionResult] = field(default_factory=list)
    kl_is_lower_bound: bool = False  # true of every KL above, for a llama-server
    tokenizer: TokenizerCheck | None = None


@dataclass(frozen=True)
class Pair:
    """Two candidates' indices, and the second's mean KL minus the first's."""

    first: int
    second: int
    kl_difference: Estimate
    p_value: float | None
    distinguishable: bool


@dataclass(frozen=True)
class TaskPair:
    """Two candidates' indices, and how many questions only one of them gets right."""

    task: str
    metric: str
    first: int
    second: int
    only_first: int
    only_second: int
    p_value: float | None
    distinguishable: bool


@dataclass(frozen=True)
class GridColumn:
    name: str
    kind: str  # "kl", "agreement", "perplexity", "task" or "mean"
    metric: str | None  # of a task
    is_percent: bool  # its values are shares, which the tables show in percent
    higher_is_better: bool
    questions: int | None = None
    shots: int | None = None


@dataclass(frozen=True)
class GridCell(Estimate):
    mark: str | None  # "best", or "tied" if a paired test cannot tell it from the best


@dataclass(frozen=True)
class GridRow:
    name: str
    size_bytes: int | None
    cells: list[GridCell | None]


@dataclass(frozen=True)
class Grid:
    """Its rows are the reference and then the candidates."""

    columns: list[GridColumn] = field(default_factory=list)
    rows: list[GridRow] = field(default_factory=list)
    comparisons: int = 0  # the number of tests that the marks are corrected for


@dataclass(frozen=True)
class DisputedQuestion:
    question: str
    first_answer: str | None  # None if it is known only that the answer is wrong
    second_answer: str | None
    first_is_right: bool


@dataclass(frozen=True)
class Disagreement:
    """Two rows of the grid, and the questions that only one of them gets right."""

    task: str
    first: int
    second: int
    only_first: int
    only_second: int
    examples: list[DisputedQuestion]


@dataclass
class Comparison:
    version: int
    llama_cpp_python: str
    reference: ReferenceResult
    candidates: list[Candidate]
    grid: Grid = field(default_factory=Grid)
    files: list[str] = field(default_factory=list)
    tokens: int = 0
    windows: int = 0
    longest_window: int = 0
    disagreements: list[Disagreement] = field(default_factory=list)
    pairs: list[Pair] = field(default_factory=list)
    task_pairs: list[TaskPair] = field(default_factory=list)
    findings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    noise_floor: NoiseFloor | None = None
    closest: int | None = None  # a candidate's index
    repeated_windows: int = 0
    checksum: str = CHECKSUM

    @property
    def models(self) -> list[ModelResult]:
        return [self.reference, *self.candidates]

    @property
    def has_intervals(self) -> bool:
        """Whether the text and the chats are enough for them."""
        return bool(self.reference.perplexity and self.reference.perplexity.interval)
