"""Build a bundle: extract, merge, train the routers, save, and measure what was saved."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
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
from tllm.ops.core.checkpoints.tensor_files import content_hash, read_header
from tllm.ops.core.errors import refuse_all
from tllm.ops.core.lifecycle.outputs import Findings, Origin, planned, publish
from tllm.ops.core.models.loading import check_loadable, load_model, load_tokenizer
from tllm.ops.core.models.saving import save_tensors
from tllm.ops.core.options import RunOptions
from tllm.ops.core.progress import log, warn
from tllm.ops.core.results import Requirement, Result
from tllm.ops.core.storage import cache
from tllm.ops.core.storage.lineage import write_stored
from tllm.ops.core.storage.publishing import Workspace, workspace
from tllm.ops.core.storage.resume import ResumeState


@dataclass(frozen=True)
class Building:
    """Checked inputs."""

    metrics: tuple[str, ...]
    base: Checkpoint
    sources: Mapping[str, Checkpoint]
    objectives: Objectives | None
    settings: ExpertSettings
    options: RunOptions
    out: Path

    def run(self, requirements: list[Requirement], force: bool, resume: bool) -> Result:
        self._check()
        base, settings, count = self.base, self.settings, len(self.sources)
        description = BundleManifest(
            base=base_reference(base),
            base_weights=base.weights_hash,
            objectives=list(self.sources),
            experts=grid(count, 1) + between(count) * settings.merge,
            routers=router_points(count) if self.objectives else [],
        )
        rewards = self.objectives and Rewards(self.objectives, base, settings).split(settings.limit)
        sizes = {"experts": len(description.experts), "routers": len(description.routers)}
        if self.options.dry_run:
            return planned(self.metrics, model=str(base.folder), out=str(self.out), **sizes)
        with workspace(self.out, force=force) as space:
            experts, lost = self._experts(description)
            save_tensors(space.staged / WEIGHTS, extraction.expert_tensors(experts))
            write_stored(space.staged / FILE_NAME, description)
            metrics = dict.fromkeys(self.metrics) | sizes | {"update_lost": max(lost, default=None)}
            details: dict[str, Any] = {"objectives": description.objectives}
            if rewards:
                mixer = Mixer(load_model(base, self.options), description, experts, [])
                details["table"] = table = self._route(mixer, *rewards, space, resume)
                metrics["tchebycheff"] = fmean(row["router"] for row in table)
                metrics["tchebycheff_soup"] = fmean(row["soup"] for row in table)
            return publish(
                space,
                Origin(base.weights_hash),
                Origin(content_hash(read_header(space.staged / WEIGHTS))),
                Findings(metrics, [], details),
                command="align experts",
                settings=asdict(settings),
                seed=self.options.seed,
                requirements=requirements,
                files={},
            )

    def _check(self) -> None:
        for source in (self.base, *self.sources.values()):
            check_loadable(source, self.options)
        words = load_tokenizer(self.base).get_vocab()
        refuse_all(
            [
                f"The expert {name!r} has another tokenizer than the base {self.base.folder}."
                for name, source in self.sources.items()
                if load_tokenizer(source).get_vocab() != words
            ]
        )

    def _experts(self, description: BundleManifest) -> tuple[list[extraction.Expert], list[float]]:
        own, lost = [], []
        for name, source in self.sources.items():
            if source.adapter:
                own.append(extraction.from_adapter(name, source))
            else:
                expert, share = extraction.from_checkpoint(name, source, self.base, self.settings)
                own.append(expert)
                lost.append(share)
        points = description.experts[len(own) :]
        log.info(f"Merging {len(points)} in-between expert(s).")
        return own + [extraction.merge(own, point, self.settings.rank) for point in points], lost

    def _route(
        self, mixer: Mixer, taught: Rewards, unseen: Rewards, space: Workspace, resume: bool
    ) -> list[dict[str, Any]]:
        """Train and save the routers. Gives each one's Tchebycheff value on held-out rows."""
        description, seed = mixer.description, self.options.seed
        hashes = [source.weights_hash for source in (self.base, *self.sources.values())]
        key = cache.digest(hashes, taught.data, asdict(self.settings), seed)
        resume_state = ResumeState(space.progress, key, resume=resume)
        taught.load_judges(mixer.model.device)  # the parts share their judges
        scale = Scale(mixer, taught.limited(self.settings.limit), seed)
        training = RouterTraining(mixer, taught, scale, self.settings, seed)
        for number in range(len(description.routers)):
            log.info(f"Router {number + 1} of {len(description.routers)}.")
            mixer.routers.append(new_router(mixer, number))
            mixer.routers[number] = resume_state.once(str(number), partial(training.train, number))
        tensors = extraction.expert_tensors(mixer.experts) | router_tensors(mixer.routers)
        save_tensors(space.staged / WEIGHTS, tensors)
        scale = Scale(
            load_mixer(Bundle(space.staged, description, self.base), mixer.model), unseen, seed
        )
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
