"""A list of requests, all checked first and then run so that a failure loses only itself."""

import dataclasses
import itertools
import math
from collections import Counter
from collections.abc import Iterator, Mapping

from uniaction_jax import media
from uniaction_jax.parallel.hosts import failing_together, is_writer, on_any_host
from uniaction_jax.pipeline import recording
from uniaction_jax.pipeline.pipeline import UniActionPipeline
from uniaction_jax.pipeline.request import Request, Shot
from uniaction_jax.pipeline.weights import PROMPTS_KEPT
from uniaction_jax.progress import track
from uniaction_jax.tables import refuse_rows


def refuse(problems: Mapping[str, object], heading: str) -> None:
    refuse_rows([f"{name}: {problem}" for name, problem in problems.items()], heading)


def check_distinct_outputs(requests: Mapping[str, Request]) -> None:
    paths = {name: [path.resolve() for path in each.paths] for name, each in requests.items()}
    uses = Counter(itertools.chain(*paths.values()))
    clashes = {
        name: requests[name].output
        for name, own in paths.items()
        if not own or any(uses[path] > 1 for path in own)
    }
    refuse(clashes, "Nothing was generated, because each request needs an output of its own:")


def generate_all(
    pipe: UniActionPipeline, requests: Mapping[str, Request], *, overwrite: bool = False
) -> list[str]:
    """Write the named requests that are not finished yet, and return those names."""
    pending = _check_all(pipe, requests, overwrite)
    if not pending:
        return []
    passes = sum(len(shot.terms) for shot in pending.values())
    denoiser = pipe.denoiser(next(iter(pending.values())), passes)
    slots = denoiser.weights.cost.layout.data * denoiser.weights.cost.layout.fsdp
    failures: dict[str, Exception] = {}
    for names in itertools.batched(pending, PROMPTS_KEPT // 2):
        denoiser.weights.prompts(term.prompt for name in names for term in pending[name].terms)
        for group in track(list(_groups({n: pending[n] for n in names}, slots)), "Requests"):
            failures |= _run_group(pipe, {name: requests[name] for name in group})
    notes = {n: " ".join([str(e), *getattr(e, "__notes__", ())]) for n, e in failures.items()}
    refuse(notes, f"{len(failures)} of {len(pending)} requests failed; the rest are written:")
    return list(pending)


def _check_all(
    pipe: UniActionPipeline, requests: Mapping[str, Request], overwrite: bool
) -> dict[str, Shot]:
    """The unfinished requests' shots, less their images, which would fill memory."""
    check_distinct_outputs(requests)
    shots, unfinished, problems = {}, [], {}
    for name, request in track(requests.items(), "Checking"):
        try:
            shot = pipe.check(request, overwrite=True)
            with failing_together():
                skipped = not is_writer() or (not overwrite and _finished(pipe, request, shot))
            unfinished.append(not skipped)
            shots[name] = dataclasses.replace(shot, image=shot.image[:0].copy())
        except (ValueError, OSError) as error:
            problems[name] = error
    refuse(problems, "Nothing was generated, because of these requests:")
    return dict(itertools.compress(shots.items(), on_any_host(unfinished)))


def _finished(pipe: UniActionPipeline, request: Request, shot: Shot) -> bool:
    """Whether its files exist. One that another request made is neither trusted nor replaced."""
    wanted = recording.essentials(recording.record(request, shot, pipe.options))
    for path in request.paths:
        if path.exists() and recording.essentials(media.read_metadata(path) or {}) != wanted:
            raise FileExistsError(
                f"{path} exists, but was not made by this request. Move it, or pass --overwrite."
            )
    return all(path.exists() for path in request.paths)


def _groups(shots: Mapping[str, Shot], slots: int) -> Iterator[tuple[str, ...]]:
    """Requests of one shape and schedule, in groups whose passes fill the mesh's slots."""
    alike: dict[tuple, list[str]] = {}
    for name, shot in shots.items():
        alike.setdefault((len(shot.terms), shot.clip, shot.schedule), []).append(name)
    for (passes, *_), names in alike.items():
        yield from itertools.batched(names, slots // math.gcd(slots, passes))


def _run_group(pipe: UniActionPipeline, requests: Mapping[str, Request]) -> dict[str, Exception]:
    try:
        shots = [pipe.check(request, overwrite=True) for request in requests.values()]
        denoiser = pipe.denoiser(shots[0], len(shots))
        sampled = denoiser.denoise([next(shot.clips()) for shot in shots])
    except Exception as error:
        if len(requests) == 1:
            return dict.fromkeys(requests, error)
        alone = (_run_group(pipe, {name: request}) for name, request in requests.items())
        return {name: error for failures in alone for name, error in failures.items()}
    failures = {}
    for (name, request), shot, latents in zip(requests.items(), shots, sampled, strict=True):
        try:
            pipe.make(request, shot, sampled=latents)
        except Exception as error:
            failures[name] = error
    return failures
