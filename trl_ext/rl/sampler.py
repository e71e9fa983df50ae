"""Sampling a turn from the policy: on the fast path, wherever that gives the same distribution as `generate`."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Self

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..fast.decoding import Decoder, ReplayingDecoder, has_experts, is_replayable
from ..fast.sampling import can_sample, sample
from ..fast.scoring import is_fast
from ..fast.stopping import StopStrings
from ..models.backbone import without_peft
from ..models.engine import Engine
from ..models.sharding import filled
from ..stateful import Plain
from .custom import as_list

if TYPE_CHECKING:
    from ..trainers.online_config import OnlineConfig


class Turn(NamedTuple):
    """For each row, its tokens, and from vLLM their log-probs and the tokens that could have been in their place."""

    ids: list[list[int]]
    logps: list | None = None
    candidates: list | None = None


@dataclass
class Stops:
    """What ends a completion."""

    ids: list[int]
    strings: StopStrings | None = None

    @classmethod
    def of(cls, known: Iterable[object], settings: Plain, tokenizer: PreTrainedTokenizerBase) -> Self:
        """The `known` stop tokens, each an id, a list or `None`, and what the user's `settings` for `generate` add."""
        ids = [token for found in (*known, settings.get("eos_token_id")) for token in as_list(found)]
        strings = as_list(settings.get("stop_strings"))
        if not all(isinstance(string, str) and string for string in strings):
            raise ValueError(f"Each of `stop_strings` must be text that is not empty, unlike {strings}.")
        return cls(list(dict.fromkeys(ids)), StopStrings(tokenizer, strings) if strings else None)

    def has_ended(self, ids: list[int]) -> bool:
        return (bool(ids) and ids[-1] in self.ids) or (self.strings is not None and self.strings.end_in(ids))

    def cut(self, turn: Turn) -> Turn:
        if self.strings is None:
            return turn
        lengths = list(map(self.strings.length, turn.ids))
        ids, *rest = (rows and [row[:length] for row, length in zip(rows, lengths, strict=True)] for rows in turn)
        return Turn(ids or [], *rest)


@dataclass
class Sampler:
    """
    Attributes:
        settings: As for `generate`. Under vLLM there are none.
        prefill_tokens: The most prompt tokens to read in one pass.
        skeleton: For a sharded policy, a copy without weights from before any engine wrapped it.
    """

    policy: PreTrainedModel
    args: "OnlineConfig"
    engine: Engine
    settings: Plain
    stops: Stops
    prefill_tokens: int
    skeleton: PreTrainedModel | None = None

    def __post_init__(self) -> None:
        self.whole_policy: PreTrainedModel | None = None
        self.given: dict[int, list[int]] = {}  # by row, the tokens that take the place of the next turn's sample
        stays_spread = self.engine.spreads_weights and not self.args.ds3_gather_for_generation
        if self.args.cuda_graphs and (has_experts(self.policy) or stays_spread or not self._is_fast):
            raise ValueError("`cuda_graphs` needs a model without experts, and settings that the fast sampler serves.")

    @property
    def _is_fast(self) -> bool:
        return is_fast(self.policy) and can_sample(self.settings)

    @contextmanager
    def gathered(self) -> Iterator[None]:
        """Gather a sharded policy once for all turns, in which ranks may then take different numbers of steps."""
        if not (self.engine.spreads_weights and self.args.ds3_gather_for_generation) or self.args.use_vllm:
            yield
            return
        try:
            with filled(self.skeleton, self.policy, self.engine.device, self.engine.compute_dtype) as self.whole_policy:
                yield
        finally:
            self.whole_policy = None

    def turn(self, prompt_ids: list[list[int]], generate: Callable[[list[int]], Turn]) -> Turn:
        """A turn for each prompt. `generate(rows)` samples for those rows that the fast path cannot."""
        given, self.given = self.given, {}
        # vLLM takes whole groups, and a sharded model needs every rank to take part.
        samples_all = self.args.use_vllm or self.engine.is_sharded
        rows = [row for row in range(len(prompt_ids)) if samples_all or row not in given]
        policy = self.whole_policy or self.policy
        was_training = policy.training
        try:
            policy.eval()
            sampled = self.sample([prompt_ids[row] for row in rows]) if rows else []
            turn = self.stops.cut(generate(rows) if sampled is None else Turn(sampled))
        finally:
            policy.train(was_training)
        ids = dict(zip(rows, turn.ids, strict=True)) | given
        # TRL makes no correction for a token without a log-prob.
        logps = turn.logps and [[None] * len(given[row]) if row in given else x for row, x in enumerate(turn.logps)]
        return Turn([ids[row] for row in range(len(prompt_ids))], logps, turn.candidates)

    def sample(self, prompt_ids: list[list[int]]) -> list[list[int]] | None:
        """`None` if the fast path does not serve the policy as it is now."""
        if not self._is_fast or (self.engine.spreads_weights and self.whole_policy is None):
            return None
        replays = self.args.cuda_graphs
        if replays is None:
            replays = self.engine.device.type == "cuda" and is_replayable(self.skeleton or self.policy)
        with self.engine.accelerator.autocast():
            return sample(
                without_peft(self.whole_policy or self.policy),
                prompt_ids,
                self.settings,
                self.prefill_tokens,
                self.args.cast_lm_head_to_fp32,
                decoder=ReplayingDecoder if replays else Decoder,
                stop_strings=self.stops.strings,
            )
