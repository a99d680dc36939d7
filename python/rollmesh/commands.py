"""What `train` and `eval` do."""

import itertools
import math
import statistics

from rollmesh.data import Dataset
from rollmesh.engine import core
from rollmesh.errors import InputError
from rollmesh.job import Job
from rollmesh.progress import Progress
from rollmesh.recipe import Recipe
from rollmesh.run_folder import RunFolder

# The engine admits as many of these as its cache holds, and the next as each one ends.
_EVAL_BATCH_ROWS = 1024
_COUNTS = ("skipped_updates", "trained_tokens", "unscored_samples")


def run_training(recipe: Recipe) -> dict[str, object]:
    if recipe.sampling.temperature == 0:
        raise InputError(
            "`sampling.temperature` is 0, so a group's samples would all be the same and nothing "
            "would be learnt. Raise it; `eval.temperature: 0` makes evaluation alone greedy."
        )
    with RunFolder(recipe.output) as folder:
        return _run_job(Job(recipe, trains=True), folder)


def _run_job(job: Job, folder: RunFolder) -> dict[str, object]:
    assert job.train_data
    progress = Progress(job)
    progress.show_job()
    if job.recipe.batch.samples == 1:
        progress.warn("`batch.samples` is 1, so every advantage is 0. GRPO needs 2 or more.")
    folder.start(job)
    policy = job.load_decoder(trainable=True)
    steps = job.count_steps(job.train_data)
    result: dict[str, object] = {"steps": steps, "model": str(folder.model)}

    def evaluate(step: int, key: str) -> None:
        if job.eval_data:
            scores = _evaluate(job, job.eval_data, policy, progress)
            folder.add_evaluation(step, scores)
            result[key] = scores["reward"]

    evaluate(0, "eval_reward_before")
    _train(job, job.train_data, policy, folder, progress)
    folder.save_model(job, policy)
    evaluate(steps, "eval_reward_after")
    return result


def run_evaluation(recipe: Recipe) -> dict[str, object]:
    if recipe.data.eval is None:
        raise InputError("`data.eval` is not set. Give it the file of prompts to evaluate on.")
    job = Job(recipe, trains=False)
    assert job.eval_data
    progress = Progress(job)
    progress.show_job()
    return dict(_evaluate(job, job.eval_data, job.load_decoder(trainable=False), progress))


def _train(
    job: Job, data: Dataset, policy: core.Decoder, folder: RunFolder, progress: Progress
) -> None:
    recipe = job.recipe
    steps = job.count_steps(data)
    batches = itertools.chain.from_iterable(
        data.batches(recipe.batch.rows, f"{recipe.seed}/{epoch}" if recipe.data.shuffle else None)
        for epoch in itertools.count()
    )
    front = job.front(data, enumerate(itertools.islice(batches, steps), 1))
    reference = job.load_decoder(trainable=False) if job.has_reference else None
    with progress.bar("training", steps) as advance:

        def observe(record: core.Record) -> None:
            metrics = {"step": record.step, **record.metrics}
            metrics.update({name: int(metrics[name]) for name in _COUNTS})
            folder.add_step(job, record, metrics)
            progress.show_step(metrics, steps)
            advance()

        core.run_grpo(policy, reference, job.plan, job.grpo(steps), front, observe)


def _evaluate(
    job: Job, data: Dataset, policy: core.Decoder, progress: Progress
) -> dict[str, float]:
    recipe = job.recipe
    temperature = (
        recipe.sampling.temperature if recipe.eval.temperature is None else recipe.eval.temperature
    )
    samples = recipe.eval.samples or (recipe.batch.samples if temperature > 0 else 1)
    # Every evaluation draws step 0's noise, so that two of them differ by their weights alone.
    front = job.front(data, ((0, rows) for rows in data.batches(_EVAL_BATCH_ROWS)))
    rewards: list[float] = []
    with progress.bar("evaluating", len(data.rows)) as advance:

        def observe(group: core.Group) -> None:
            rewards.extend(sample.reward for sample in group.samples if sample.reward is not None)
            advance()

        core.evaluate(policy, job.plan, job.sampling(samples, temperature), front, observe)
    mean = statistics.fmean(rewards) if rewards else math.nan
    progress.say(f"held-out reward {mean:.3f}, over {len(rewards):,} samples")
    total = len(data.rows) * samples
    return {
        "reward": mean,
        "rows": len(data.rows),
        "samples": total,
        "unscored_samples": total - len(rewards),
    }
