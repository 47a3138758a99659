"""Build a bundle: extract, merge, train the routers, save, and measure what was saved."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import Any

from tllm.ops.align.experts import extraction
from tllm.ops.align.experts.bundle import FILE_NAME, WEIGHTS, Bundle, BundleManifest
from tllm.ops.align.experts.mixing import Mixer, load_mixer, router_tensors
from tllm.ops.align.experts.objectives import Objectives
from tllm.ops.align.experts.preferences import between, grid, router_points, tchebycheff
from tllm.ops.align.experts.routers import RouterTraining, new_router
from tllm.ops.align.experts.scoring import Rewards, Scale
from tllm.ops.align.experts.settings import ExpertSettings
from tllm.ops.core.checkpoints.files import Checkpoint, base_reference
from tllm.ops.core.errors import refuse_all
from tllm.ops.core.lifecycle.memory import estimate
from tllm.ops.core.lifecycle.method import Findings, Method
from tllm.ops.core.lifecycle.outputs import Origin, origin_of
from tllm.ops.core.models.loading import check_loadable, load_model, load_tokenizer
from tllm.ops.core.models.saving import save_tensors
from tllm.ops.core.options import RunOptions
from tllm.ops.core.progress import log, warn
from tllm.ops.core.storage import cache
from tllm.ops.core.storage.lineage import write_stored
from tllm.ops.core.storage.publishing import Workspace
from tllm.ops.core.storage.resume import ResumeState
from tllm.ops.core.training.memory import WorkingSet, training_peak
from tllm.ops.core.training.settings import TrainPlan


class Building(Method[Origin]):
    def __init__(
        self,
        base: Checkpoint,
        sources: Mapping[str, Checkpoint],
        objectives: Objectives | None,
        settings: ExpertSettings,
        options: RunOptions,
        *,
        resume: bool,
    ) -> None:
        self._base, self._sources, self._objectives = base, sources, objectives
        self._settings, self._options, self._resume = settings, options, resume
        self.source, self.settings = Origin(base.weights_hash), settings.model_dump()
        count = len(sources)
        self._description = described = BundleManifest(
            base=base_reference(base),
            base_weights=base.weights_hash,
            objectives=list(sources),
            experts=grid(count, 1) + between(count) * settings.merge,
            routers=router_points(count) if objectives else [],
        )
        self._sizes = {"experts": len(described.experts), "routers": len(described.routers)}

    def plan(self) -> dict[str, Any]:
        self._check()
        rewards = self._objectives and Rewards(self._objectives, self._base, self._settings)
        self._rewards = rewards.split(self._settings.limit) if rewards else None
        plan: dict[str, Any] = {"model": str(self._base.folder), **self._sizes}
        if self._rewards:  # training a router is like training a LoRA, with the experts held too
            texts = [row for rows in self._rewards[0].texts.values() for row in rows]
            like = replace(TrainPlan.constant(1, 1), batch_size=self._settings.batch_size)
            like = replace(like, lora_rank=self._settings.rank)
            step = WorkingSet(texts, vectors=2 * self._sizes["experts"] - 3)
            plan["estimate"] = estimate(training_peak(self._base, self._options, like, step))
        return plan

    def run(self, space: Workspace) -> Origin:
        experts, self._lost = self._experts(self._description)
        tensors = extraction.expert_tensors(experts)
        if self._rewards:
            mixer = Mixer(load_model(self._base, self._options), self._description, experts, [])
            self._route(mixer, self._rewards[0], space)
            tensors = extraction.expert_tensors(mixer.experts) | router_tensors(mixer.routers)
            self._model = mixer.model  # frozen, so it need not be loaded again
        save_tensors(space.staged / WEIGHTS, tensors)
        write_stored(space.staged / FILE_NAME, self._description)
        return origin_of(space.staged / WEIGHTS)

    def measure(self, saved: Origin, space: Workspace) -> Findings:
        metrics = self._sizes | {"update_lost": max(self._lost, default=None)}
        details: dict[str, Any] = {"objectives": self._description.objectives}
        if self._rewards:
            details["table"] = table = self._held_out(self._rewards[1], space)
            metrics["tchebycheff"] = fmean(row["router"] for row in table)
            metrics["tchebycheff_soup"] = fmean(row["soup"] for row in table)
        return Findings(metrics, details=details)

    def _check(self) -> None:
        for source in (self._base, *self._sources.values()):
            check_loadable(source, self._options)
        words = load_tokenizer(self._base).get_vocab()
        refuse_all(
            [
                f"The expert {name!r} has another tokenizer than the base {self._base.folder}."
                for name, source in self._sources.items()
                if load_tokenizer(source).get_vocab() != words
            ]
        )

    def _experts(self, description: BundleManifest) -> tuple[list[extraction.Expert], list[float]]:
        own, lost = [], []
        for name, source in self._sources.items():
            if source.adapter:
                own.append(extraction.from_adapter(name, source))
            else:
                expert, share = extraction.from_checkpoint(name, source, self._base, self._settings)
                own.append(expert)
                lost.append(share)
        points = description.experts[len(own) :]
        log.info(f"Merging {len(points)} in-between expert(s).")
        return own + [extraction.merge(own, point, self._settings.rank) for point in points], lost

    def _route(self, mixer: Mixer, taught: Rewards, space: Workspace) -> None:
        description, seed = mixer.description, self._options.seed
        hashes = [source.weights_hash for source in (self._base, *self._sources.values())]
        key = cache.digest(hashes, taught.data, self._settings.model_dump(), seed)
        resume_state = ResumeState(space.progress, key, resume=self._resume)
        taught.load_judges(mixer.model.device)  # the parts share their judges
        scale = Scale(mixer, taught.limited(self._settings.limit), seed)
        training = RouterTraining(mixer, taught, scale, self._settings, seed)
        for number in range(len(description.routers)):
            log.info(f"Router {number + 1} of {len(description.routers)}.")
            mixer.routers.append(new_router(mixer, number))
            mixer.routers[number] = resume_state.once(str(number), partial(training.train, number))

    def _held_out(self, unseen: Rewards, space: Workspace) -> list[dict[str, Any]]:
        """Each saved router's Tchebycheff value."""
        description = self._description
        mixer = load_mixer(Bundle(space.staged, description, self._base), self._model)
        scale = Scale(mixer, unseen, self._options.seed)
        table: list[dict[str, Any]] = [
            {
                "preference": [round(weight, 3) for weight in point],
                "router": tchebycheff(point, scale(description.blends(point, "hoe"))),
                "soup": tchebycheff(point, scale(description.blends(point, "soup"))),
            }
            for point in description.routers
        ]
        if behind := sum(row["router"] < row["soup"] for row in table):
            warn(f"{behind} of {len(table)} routers are behind the soup on held-out rows.")
        return table
