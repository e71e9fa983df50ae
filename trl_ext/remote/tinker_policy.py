"""A model on a Tinker service, in the roles that a local policy plays: it samples, scores and is saved."""

import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch
from torch import Tensor, nn
from transformers import AutoConfig, GenerationConfig, PreTrainedConfig, PreTrainedModel

from ..files import write_whole
from ..models.backbone import context_length
from ..rl.rollout import Rollout
from ..rl.sampler import Sampler
from ..rl.scorer import Scored, Scorer
from ..stateful import Plain, SavedModel
from .tinker_service import Service

FORMAT_VERSION = 1
RECORD = "tinker.json"


class RemoteModel(PreTrainedModel):
    """A handle on the service's policy or reference. Its one weight is for an optimiser to hold, and never learns."""

    def __init__(self, config: PreTrainedConfig, service: Service, is_reference: bool = False) -> None:
        super().__init__(config)
        self.service, self.is_reference = service, is_reference
        self.embed_tokens = nn.Embedding.from_pretrained(torch.zeros(1, 1), freeze=False)
        self.sampled: dict[tuple[int, ...], list[float]] = {}  # the sampler's log-probs, by prompt plus completion

    @classmethod
    def named(cls, name: str, service: Service, trust_remote_code: bool) -> Self:
        theirs = AutoConfig.from_pretrained(name, trust_remote_code=trust_remote_code).get_text_config()
        sizes = {"vocab_size": theirs.vocab_size, "max_position_embeddings": context_length(theirs)}
        model = cls(PreTrainedConfig(name_or_path=name, eos_token_id=theirs.eos_token_id, **sizes), service)
        model.generation_config = GenerationConfig(eos_token_id=theirs.eos_token_id)
        with suppress(OSError):  # not every model has one
            model.generation_config.eos_token_id = GenerationConfig.from_pretrained(name).eos_token_id
        return model

    def logps(self, rows: list[tuple[int, ...]]) -> list[list[float]]:
        """For each token of a row but the first."""
        known = dict(self.sampled)
        if asked := [row for row in dict.fromkeys(rows) if row not in known]:
            sampler = self.service.reference if self.is_reference else self.service.sampler
            known |= zip(asked, self.service.logps(sampler, list(map(list, asked))), strict=True)
        return [known[row] for row in rows]

    def save_pretrained(self, folder: str, **options: object) -> None:
        record = {"format_version": FORMAT_VERSION, "base_model": self.service.model, **self.service.save()}
        write_whole(Path(folder, RECORD), json.dumps(record, indent=2))


@dataclass
class SavedRemotely(SavedModel):
    policy: RemoteModel
    method: str

    def identity(self) -> Plain:
        service = self.policy.service
        return {"trainer": self.method, "engine": "Tinker", "base model": service.model, "adapter": service.lora}

    def load_weights(self, folder: Path) -> None:
        self.policy.sampled = {}
        self.policy.service.load(json.loads((folder / RECORD).read_bytes())["state_path"])


class RemoteSampler(Sampler):
    def sample(self, prompt_ids: list[list[int]]) -> list[list[int]]:
        sequences = self.policy.service.sample(prompt_ids, self.args.max_completion_length, self.stops.ids)
        self.policy.sampled = {
            (*prompt, *sequence.tokens): [0.0] * (len(prompt) - 1) + sequence.logprobs
            for prompt, sequence in zip(prompt_ids, sequences, strict=True)
        }
        return [list(sequence.tokens) for sequence in sequences]


class RemoteScorer(Scorer):
    def score(self, model: PreTrainedModel, part: Rollout, with_router_loss: bool = False) -> Scored:
        return scored(part, list(map(torch.tensor, model.logps([tuple(row.tolist()) for row in part.token_rows()]))))


def scored(part: Rollout, logps: list[Tensor]) -> Scored:
    """From the service's log-probs of whole rows. It gives no entropy, which minus a sample's log-prob estimates."""
    lengths = part.completion_mask.sum(dim=1).tolist()
    ours = torch.cat([row[len(row) - length :] for row, length in zip(logps, lengths, strict=True)])
    padded = torch.zeros_like(part.rewards).masked_scatter(part.completion_mask.bool(), ours.to(part.rewards))
    return Scored(padded, entropy=-padded.detach())
