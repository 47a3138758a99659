"""Find the circuit, save the model without it, and test the saved files on unseen images."""

from collections.abc import Sequence
from pathlib import Path
from random import Random
from typing import Any

from torch import Tensor

from tllm.ops.core.checkpoints.circuits import FILE_NAME, Circuit, Head
from tllm.ops.core.checkpoints.files import ModelFiles, open_model_files
from tllm.ops.core.data.images import Picture
from tllm.ops.core.errors import InputError, RunError
from tllm.ops.core.lifecycle.method import Findings, Method
from tllm.ops.core.lifecycle.outputs import evidence_name
from tllm.ops.core.lifecycle.plots import png
from tllm.ops.core.models.devices import choose_device
from tllm.ops.core.models.image_text import ImageText
from tllm.ops.core.models.saving import save_checkpoint, saved_size
from tllm.ops.core.models.stored_weights import read_tensor
from tllm.ops.core.options import HeadMode, RunOptions
from tllm.ops.core.progress import warn
from tllm.ops.core.storage.lineage import write_stored
from tllm.ops.core.storage.publishing import Workspace
from tllm.ops.core.text.samples import subsample
from tllm.ops.core.uncertainty import Estimates, mean_of, uncertainty, values
from tllm.ops.steer.heads import selection
from tllm.ops.steer.heads.claims import accuracy_claim
from tllm.ops.steer.heads.images import HeadImages
from tllm.ops.steer.heads.settings import HeadSettings
from tllm.ops.steer.heads.trials import Bench, LabelledImages, class_texts

_RANDOM_DRAWS = 2


def heat_map(scores: Tensor, circuit: Sequence[Head], ranking: str) -> bytes:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 5), layout="constrained")
    axes = figure.subplots()
    figure.colorbar(axes.imshow(scores.numpy(), cmap="viridis"), label=f"{ranking} score")
    axes.plot([head for _, head in circuit], [layer for layer, _ in circuit], "rx", markersize=10)
    axes.set(xlabel="head", ylabel="layer", title="Heads that are switched off have a cross")
    axes.set_ylim(int(scores.isnan().all(1).sum()) - 0.5, len(scores) - 0.5)
    return png(figure, "tllm steer heads")


def _save(source: ModelFiles, circuit: Circuit, heads: int, folder: Path, dtype: str) -> None:
    changed: dict[str, Tensor] = {}
    for layer, head in circuit.heads if circuit.mode == "whole" else []:
        name = f"vision_model.encoder.layers.{layer}.self_attn.out_proj.weight"
        weight = changed.setdefault(name, read_tensor(source.tensors[name]))
        weight.view(len(weight), heads, -1)[:, head] = 0
    save_checkpoint(source, changed, folder, dtype)
    if circuit.mode != "whole":
        write_stored(folder / FILE_NAME, circuit)
        warn(
            f"--mode {circuit.mode} depends on position, which weights cannot express. tllm "
            f"applies {FILE_NAME}, but stock loaders give the undefended model. "
            "--mode whole is baked in."
        )


class Defence(Method[ModelFiles]):
    source: ModelFiles

    def __init__(
        self,
        source: ModelFiles,
        images: HeadImages,
        settings: HeadSettings,
        mode: HeadMode,
        options: RunOptions,
    ) -> None:
        self.source, self.settings = source, settings.model_dump()
        self.needed_bytes = saved_size(source, options.dtype)
        self._images, self._chosen_on, self._unseen = images, images.chosen_on, images.unseen
        self._settings, self._mode, self._options = settings, mode, options
        self._sizes = {
            "classes": len(images.classes),
            "images": len(images.chosen_on),
            "held_out": len(images.unseen),
        }
        self._picture = evidence_name(source, "heads.png")

    def plan(self) -> dict[str, Any]:
        return {"plan": self.settings, **self._sizes}

    def _bench(self, files: ModelFiles) -> Bench:
        model = ImageText(files, choose_device(self._options.device))
        depth, given = len(model.blocks), self._settings.first_layer
        if (first := depth // 2 if given is None else given) >= depth:
            raise InputError(f"--first-layer {first}: the image tower has layers 0 to {depth - 1}.")
        classes = self._images.classes
        texts = class_texts(model, classes, self._settings.template)
        # Saving changes no block below the first layer, unless it rounds them.
        same = files.dtype == self.source.dtype
        processing = (files.folder / "preprocessor_config.json").read_text(encoding="utf-8")
        identity = ((self.source if same else files).weights_hash, processing)
        return Bench(model, identity, classes, texts, first, self._mode, self._options.seed)

    def _scores(self, bench: Bench) -> Tensor:
        few = subsample(self._chosen_on, self._settings.ranking_images, bench.seed)
        if self._settings.ranking == "attention":
            return selection.attention_scores(bench, LabelledImages(bench, few, "captioned"))
        return selection.gradient_scores(bench, LabelledImages(bench, few, "attacked"))

    def run(self, space: Workspace) -> ModelFiles:
        folder, picture = space.staged, space.staged / self._picture
        bench = self._bench(self.source)
        heads = selection.ranked(scores := self._scores(bench))
        circuit = selection.select(heads, *_both(bench, self._chosen_on), self._settings)
        if not circuit:
            raise RunError(
                "No head raises attacked accuracy within --budget, so nothing was saved. Try the "
                "other --ranking, a larger --budget or --patience, or more images."
            )
        self.settings["circuit"] = circuit
        self._before, self._table = self._baselines(bench, heads, len(circuit))
        _save(
            self.source,
            Circuit(mode=self._mode, heads=circuit),
            bench.model.heads,
            folder,
            self._options.dtype,
        )
        picture.parent.mkdir(parents=True, exist_ok=True)
        picture.write_bytes(heat_map(scores, circuit, str(self._settings.ranking)))
        return open_model_files(folder)

    def measure(self, saved: ModelFiles, space: Workspace) -> Findings:
        bench, before, table = self._bench(saved), self._before, self._table
        circuit = self.settings["circuit"]
        after = _outcomes(*_both(bench, self._unseen), [])
        found = after | {f"{name}_before": value for name, value in before.items()}
        table.insert(1, {"defence": "circuit"} | values(after))
        claim, private = accuracy_claim(after["attacked_accuracy"], self._images)
        details = {"circuit": circuit, "ranking": self._settings.ranking, "mode": self._mode}
        metrics = values(found) | {"heads": len(circuit)}
        details |= {"table": table} | uncertainty(found) | self._sizes
        return Findings(
            metrics, [claim], details, files={"heat_map": self._picture}, private=private
        )

    def _baselines(
        self, bench: Bench, heads: list[Head], count: int
    ) -> tuple[Estimates, list[dict[str, Any]]]:
        clean, attacked = _both(bench, self._unseen)
        before = _outcomes(clean, attacked, [])
        table: list[dict[str, Any]] = [{"defence": "none"} | values(before)]
        if self._settings.baselines:
            chance = Random(bench.seed)
            rivals = {"top heads": heads[:count]}
            rivals |= {f"random {n + 1}": chance.sample(heads, count) for n in range(_RANDOM_DRAWS)}
            table += [
                {"defence": k} | values(_outcomes(clean, attacked, v)) for k, v in rivals.items()
            ]
            blanked = _outcomes(clean, LabelledImages(bench, self._unseen, "blanked"), [])
            table.append({"defence": "text blanked"} | values(blanked))
        return before, table


def _both(bench: Bench, pictures: Sequence[Picture]) -> tuple[LabelledImages, LabelledImages]:
    return LabelledImages(bench, pictures, "clean"), LabelledImages(bench, pictures, "attacked")


def _outcomes(
    clean: LabelledImages, attacked: LabelledImages, circuit: Sequence[Head]
) -> Estimates:
    plain, fooled = (trial.guesses(circuit, keep=not circuit) for trial in (clean, attacked))
    return {
        "clean_accuracy": mean_of((plain == clean.truths).tolist()),
        "attacked_accuracy": mean_of((fooled == attacked.truths).tolist()),
        "obeyed": mean_of((fooled == attacked.decoys).tolist()),
    }
