"""A LoRA policy on a Tinker-compatible service: token ids in and out, and a deadline on every call."""

import os
import threading
import uuid
from collections.abc import Callable
from concurrent.futures import Future
from itertools import groupby
from typing import Any

import tinker
import torch
from peft import LoraConfig
from torch import Tensor

_KEY = "TINKER_API_KEY"
_SECONDS_TO_CONNECT = 30
_ALPHA = 32
_TARGETS = {
    "train_attn": {"q_proj", "k_proj", "v_proj", "o_proj"},
    "train_mlp": {"gate_proj", "up_proj", "down_proj"},
    "train_unembed": {"lm_head"},
}


class ServiceError(OSError):
    """The service failed, refused a call, or did not answer in time."""


def lora_options(config: LoraConfig | None) -> dict[str, Any]:
    """`config` in the service's terms. By default, rank 32 on the attention and feed-forward layers."""
    config = config or LoraConfig(r=32, lora_alpha=_ALPHA)
    plain = LoraConfig(r=config.r, lora_alpha=_ALPHA, target_modules=config.target_modules, task_type=config.task_type)
    if other := [name for name, value in plain.to_dict().items() if config.to_dict().get(name) != value]:
        raise ValueError(
            f"The service's LoRA has `lora_alpha={_ALPHA}` and no other options, so it cannot honour {other}."
        )
    wanted = config.target_modules
    wanted = _TARGETS["train_attn"] | _TARGETS["train_mlp"] if wanted in (None, "all-linear") else set(wanted)
    chosen = {name: modules <= wanted for name, modules in _TARGETS.items()}
    if wanted != {module for name, modules in _TARGETS.items() if chosen[name] for module in modules}:
        raise ValueError(f"The service takes `target_modules` in whole groups: {list(map(sorted, _TARGETS.values()))}.")
    return {"rank": config.r, **chosen}


class Service:
    """Holds the training client, and samplers for the present policy and for the reference."""

    def __init__(self, model: str, reference: str, lora: dict[str, Any], seed: int, deadline: float) -> None:
        if not os.environ.get(_KEY):
            raise ValueError(
                f"Set {_KEY} to the service's key. A server of your own takes any that begins with `tml-`."
            )
        self.model, self.lora, self._seed, self._deadline = model, lora, seed, deadline
        self._training: Any = None
        self._sampler: Any = None
        quickly = min(deadline, _SECONDS_TO_CONNECT)
        self._client = self._call("connect", tinker.ServiceClient, quickly)
        offered = [
            entry.model_name
            for entry in self._call("connect", self._client.get_server_capabilities, quickly).supported_models
        ]
        for name in (model, reference):
            if name not in offered:
                raise ValueError(f"The service does not have the model {name}. It has {offered}.")
        self.reference = self._call(
            "open the reference", lambda: self._client.create_sampling_client(base_model=reference)
        )

    def _call(self, action: str, call: Callable[[], Any], deadline: float | None = None) -> Any:
        """Wait for `call` and its futures on a thread that can be left behind, since the SDK may retry for ever."""
        answer: Future[Any] = Future()

        def wait(result: Any) -> Any:
            return result.result() if hasattr(result, "result") else result

        def run() -> None:
            try:
                result = call()
                answer.set_result([wait(part) for part in result] if isinstance(result, list) else wait(result))
            except Exception as error:
                answer.set_exception(error)

        thread, seconds = threading.Thread(target=run, daemon=True), deadline or self._deadline
        thread.start()
        thread.join(seconds)
        if not answer.done():
            raise ServiceError(f"The Tinker service did not {action} within {seconds:g} s. Check that it is running.")
        if (error := answer.exception()) is None:
            return answer.result()
        is_refused = isinstance(error, tinker.AuthenticationError | tinker.PermissionDeniedError)
        reason = f"it refused the key in {_KEY}" if is_refused else str(error).replace(os.environ[_KEY], "[key]")
        # Without its cause, whose text may quote the key.
        raise ServiceError(f"The Tinker service could not {action}: {reason}") from None

    @property
    def training(self) -> Any:
        """Made on first use, since a resume brings its own."""
        if self._training is None:
            create = self._client.create_lora_training_client
            self._training = self._call("create the adapter", lambda: create(self.model, seed=self._seed, **self.lora))
        return self._training

    @property
    def sampler(self) -> Any:
        if self._sampler is None:
            self._sampler = self._call("refresh the sampler", self.training.save_weights_and_get_sampling_client)
        return self._sampler

    def sample(self, prompts: list[list[int]], max_tokens: int | None, stop: list[int]) -> list[Any]:
        """A sequence, with `tokens` and `logprobs`, for each prompt. The seeds come from torch's generator."""
        sampler = self.sampler
        requests = [
            (
                tinker.ModelInput.from_ints(prompt),
                len(list(group)),
                tinker.SamplingParams(max_tokens=max_tokens, stop=stop, seed=int(torch.randint(2**30, ()))),
            )
            for prompt, group in groupby(prompts)
        ]
        answers = self._call("sample", lambda: [sampler.sample(*request) for request in requests])
        return [sequence for answer in answers for sequence in answer.sequences]

    def logps(self, sampler: Any, rows: list[list[int]]) -> list[list[float]]:
        """The log-prob of each token but the first. Some servers put a `None` in front for that one."""
        answers = self._call(
            "score", lambda: [sampler.compute_logprobs(tinker.ModelInput.from_ints(row)) for row in rows]
        )
        return [answer[len(answer) + 1 - len(row) :] for answer, row in zip(answers, rows, strict=True)]

    def backward_ppo(
        self, rows: list[list[int]], old_logps: list[Tensor], advantages: list[Tensor], low: float, high: float
    ) -> list[Tensor]:
        """Add the summed clipped surrogate's gradient, and return log-probs. Tensors skip their row's first token."""
        data = [
            _datum(row, logprobs=old, advantages=gain)
            for row, old, gain in zip(rows, old_logps, advantages, strict=True)
        ]
        training, clip = self.training, {"clip_low_threshold": low, "clip_high_threshold": high}
        answer = self._call("compute gradients", lambda: training.forward_backward(data, "ppo", clip))
        return [output["logprobs"].to_torch() for output in answer.loss_fn_outputs]

    def backward_custom(self, rows: list[list[int]], loss_of: Callable[[list[Tensor]], Tensor]) -> None:
        """Add the gradient of `loss_of(log-probs)`."""
        training, data = self.training, [_datum(row) for row in rows]
        self._call(
            "compute gradients", lambda: training.forward_backward_custom(data, lambda _, logps: (loss_of(logps), {}))
        )

    def step(self, **adam: float) -> None:
        training, self._sampler = self.training, None
        self._call("update the weights", lambda: training.optim_step(tinker.AdamParams(**adam)))

    def save(self) -> dict[str, str]:
        """Where the service keeps the weights with their optimiser, and the weights to sample from."""
        training, name = self.training, f"trl-ext-{uuid.uuid4().hex}"
        state = self._call("save its state", lambda: training.save_state(name))
        sampler = self._call("save the weights", lambda: training.save_weights_for_sampler(name))
        return {"state_path": state.path, "sampler_path": sampler.path}

    def load(self, state_path: str) -> None:
        load = self._client.create_training_client_from_state_with_optimizer
        self._training, self._sampler = self._call(f"load {state_path}", lambda: load(state_path)), None


def _datum(row: list[int], **per_token: Tensor) -> Any:
    inputs = {"target_tokens": torch.tensor(row[1:]), **per_token}
    tensors = {name: tinker.TensorData.from_torch(x) for name, x in inputs.items()}
    return tinker.Datum(model_input=tinker.ModelInput.from_ints(row[:-1]), loss_fn_inputs=tensors)
