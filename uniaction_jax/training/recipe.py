"""From a preset and its overrides to a checked, frozen recipe."""

import ast
import dataclasses
import difflib
import runpy
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import yaml
from flax import traverse_util
from ml_collections import ConfigDict

from uniaction_jax.actions import Family
from uniaction_jax.configs import PRESETS
from uniaction_jax.model.dit import REMAT
from uniaction_jax.model.lora import LoraConfig
from uniaction_jax.training.optimiser import OptimiserConfig

STAGE_NAMES = ("backbone", "stage1", "stage2", "distil")


@dataclasses.dataclass(frozen=True)
class StageConfig:
    updates: int
    batch_size: int
    seed: int
    prompt_dropout: float
    optimiser: OptimiserConfig

    def __post_init__(self) -> None:
        if min(self.updates, self.batch_size - 1, self.seed) < 0 or self.seed >= 2**31:
            raise ValueError("A stage needs a batch_size from 1, and updates and a seed from 0.")
        if not 0 <= self.prompt_dropout <= 1:
            raise ValueError(f"prompt_dropout is {self.prompt_dropout}, but must be from 0 to 1.")


@dataclasses.dataclass(frozen=True)
class RunConfig:
    micro_batch: int
    remat: str
    save_every: int
    evaluate_every: int
    held_out_batches: int
    sample_every: int
    sample_steps: int

    def __post_init__(self) -> None:
        if self.remat not in ("auto", *REMAT):
            raise ValueError(f"Unknown remat {self.remat!r}. Use auto, {', '.join(REMAT)}.")
        for name in ("micro_batch", "save_every", "held_out_batches", "sample_steps"):
            if getattr(self, name) < 1:
                raise ValueError(f"run.{name} must be at least 1.")


@dataclasses.dataclass(frozen=True)
class Recipe:
    stages: dict[str, StageConfig]  # those that run, in order
    height: int
    width: int
    num_frames: int
    fps: int
    seed: int
    window_stride: int
    held_out: float
    shift: float
    lora: LoraConfig
    reference_count: float
    families: tuple[Family, ...]
    only_families: tuple[str, ...]
    ablation: str
    distilled_guidance: float
    quantize: str
    run: RunConfig

    def __post_init__(self) -> None:
        if not (self.shift > 0 and self.reference_count > 0 and self.distilled_guidance >= 1):
            raise ValueError(
                "shift and reference_count must be positive, and distilled_guidance at least 1."
            )

        if not 0 <= self.held_out < 1:
            raise ValueError(f"held_out is {self.held_out}, but must be from 0 to under 1.")

    @classmethod
    def of(cls, config: ConfigDict) -> Self:
        fields = config.to_dict()
        stages = {name: fields.pop(name) for name in STAGE_NAMES}
        for stage in stages.values():
            stage["optimiser"] = OptimiserConfig(**stage["optimiser"])
        built = {
            "stages": {name: StageConfig(**stages[name]) for name in _stages(fields["stages"])},
            "lora": LoraConfig(**fields["lora"]),
            "families": tuple(map(Family.from_json, fields["families"])),
            "only_families": tuple(fields["only_families"]),
            "run": RunConfig(**fields["run"]),
        }
        return cls(**fields | built)

    def what_is_learned(self) -> dict[str, Any]:
        """The settings that a resumed run must share, by their `--set` names."""
        fields = dataclasses.asdict(self)
        del fields["run"]
        flat = traverse_util.flatten_dict(fields | fields.pop("stages"), sep=".")
        return {key: value for key, value in flat.items() if not key.startswith("stages.")} | {
            "stages": list(self.stages)
        }


def _stages(text: str) -> list[str]:
    names = [f"stage{part}" if part.isdigit() else part for part in text.replace(",", " ").split()]
    if not names or names != [name for name in STAGE_NAMES if name in names]:
        raise ValueError(
            f"Cannot read the stages {text!r}. List some of backbone, 1, 2 and distil, in that "
            "order, as in 1,2."
        )
    return names


def read_config(source: str | None, default_preset: str) -> tuple[ConfigDict, dict[str, Any]]:
    """A preset, and the changes that `source` makes to it.

    `source` is a preset's name, a YAML or JSON file of changes (with an optional `preset`), or a
    Python file whose `get_config()` returns a preset with changes.
    """
    changes: dict[str, Any] = {"preset": source or default_preset}
    if source is not None and source not in PRESETS:
        changes = _read_file(Path(source).expanduser(), PRESETS[default_preset]())
    name = changes.pop("preset", default_preset)
    if name not in PRESETS:
        raise ValueError(f"Unknown preset {name!r}. Use one of {', '.join(PRESETS)}.")
    return PRESETS[name](), changes


def _read_file(path: Path, default: ConfigDict) -> dict[str, Any]:
    if not path.is_file():
        raise FileNotFoundError(f"{path} is neither a file nor a preset ({', '.join(PRESETS)}).")
    try:
        if path.suffix != ".py":
            return traverse_util.flatten_dict(yaml.safe_load(path.read_bytes()), sep=".")
        whole, usual = (
            traverse_util.flatten_dict(config.to_dict(), sep=".")
            for config in (runpy.run_path(str(path))["get_config"](), default)
        )
    except (yaml.YAMLError, AssertionError, KeyError) as error:
        raise ValueError(
            f"{path} must hold a YAML or JSON mapping, or define get_config(): {error}"
        ) from error
    return {key: value for key, value in whole.items() if usual.get(key) != value}


def parse_assignments(assignments: Sequence[str]) -> dict[str, str]:
    for text in assignments:
        if "=" not in text:
            raise ValueError(f"Cannot read --set {text}. Write KEY=VALUE, as in lora.rank=64.")
    return dict(text.split("=", 1) for text in assignments)


def apply_changes(config: ConfigDict, changes: Mapping[str, Any]) -> ConfigDict:
    """Set dotted keys. Text is read as the type of the value that it replaces."""
    current = traverse_util.flatten_dict(config.to_dict(), sep=".")
    for key, value in changes.items():
        if key not in current:
            close = difflib.get_close_matches(key, current, n=3, cutoff=0.4)
            raise ValueError(f"The recipe has no {key!r}. The nearest are: {', '.join(close)}.")
        kind = type(current[key])
        try:
            if kind is str:
                value = ",".join(map(str, value)) if isinstance(value, list) else str(value)
            elif isinstance(value, str):
                value = yaml.safe_load(value) if kind is list else ast.literal_eval(value.strip())
            if kind is list and not isinstance(value, list | tuple):
                value = [value]
            config.update_from_flattened_dict({key: list(value) if kind is list else value})
        except (TypeError, ValueError, SyntaxError, yaml.YAMLError) as error:
            raise ValueError(
                f"{key} takes a value like {current[key]!r}, not {changes[key]!r}."
            ) from error
    return config
