"""World models in Ray actors, compared with the same models run sequentially in this process."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from benchmarks.speed.measuring import BenchmarkInputs, BenchmarkResult, check_agreement, time_call
from benchmarks.speed.replays import ReplayEpisode, Replays, decide_episodes, get_commands
from wormi_ray.cluster.actor_pool import start_world_model_actors
from wormi_ray.cluster.resources import open_allocator
from wormi_ray.cluster.tasks import run_tasks
from wormi_ray.library.executor import LocalExecutor
from wormi_ray.pipeline.method import get_method
from wormi_ray.utils.progress import ProgressGenerator, run_generator


def measure(inputs: BenchmarkInputs) -> Iterator[BenchmarkResult]:
    replays = Replays(inputs.implanting_run, precision="fp32", placement="actors")
    episodes = replays.record_episodes(*inputs.select_size((16, 4), (2, 2)))
    recipe = replays.recipe
    groups = {"1 episode": [[episode] for episode in episodes[:4]], f"{len(episodes)} at once": [episodes]}
    with open_allocator(recipe.device, recipe.resources) as allocator:
        method = get_method(replays.run, recipe)
        loaders = method.get_loaders(device_config := method.get_device_config(allocator), len(episodes))
        local_seconds = run_generator(
            _time_groups(partial(method.load_agent, device_config, LocalExecutor(loaders)), groups)
        )
        with start_world_model_actors(allocator, loaders) as actors:
            actors.call_models([(name, bool) for name in loaders])
            job = partial(_time_groups, partial(method.load_agent, device_config, actors), groups)
            (actor_seconds,) = run_tasks(
                "Deciding", len(groups), [job], actors.resources, actors.agent_bundle
            )
    for label, *seconds in zip(groups, actor_seconds, local_seconds, strict=True):
        yield BenchmarkResult(
            f"A decision with `placement=actors`, {label}",
            "The same models in turn, in one process",
            *seconds,
            max_ratio=1.15,
        )


def _time_groups(
    make_agent: Any, groups: dict[str, Sequence[Sequence[ReplayEpisode]]]
) -> ProgressGenerator[list[float]]:
    agent = make_agent()
    seconds_per_decision = []
    for batches in groups.values():
        decide_episodes(agent, [episode[:1] for batch in batches for episode in batch])
        seconds, chosen = time_call(
            lambda batches=batches: [decide_episodes(agent, batch) for batch in batches]
        )
        check_agreement(
            chosen == [get_commands(batch) for batch in batches], "this placement chose other commands"
        )
        seconds_per_decision.append(seconds / sum(len(episode) for batch in batches for episode in batch))
        yield 1
    return seconds_per_decision
