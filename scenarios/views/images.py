"""How reconstructed images are shown."""

import io
from functools import partial
from typing import Any, ClassVar

import torch
from matplotlib.figure import Figure
from PIL import Image
from torch import Tensor

from attacks.images.modality import likenesses
from meta import Params

from .figures import png_bytes
from .formats import counted, number, percent
from .view import VIEWS, Card, Cards, Cell, Comparison, Measure, Pair, Scores, View

_PER_ROW = 8
_MOST_SHOWN = 32
_MOST_CARDS = 64
_INCHES, _GAP, _CAPTION = 1.1, 0.08, 0.22
"""An image's longer side, and in that unit the room beside it and below it."""
_PSNR = Measure("PSNR, dB", partial(number, digits=1))


@VIEWS.register("images")
class ImageView(View):
    """Shows each rebuilt image beside the true one, with its scores."""

    measures: ClassVar[dict[str, Measure]] = {
        "psnr": _PSNR,
        "ssim": Measure("SSIM"),
        "lpips": Measure("LPIPS"),
    }

    def explanation(self, scores: list[Scores]) -> str:
        text = (
            "The baseline is what an attacker with no update gets: the mean public image. Scores "
            "are on pixels in [0, 1], after matching each batch one to one."
        )
        if pool := max(score.get("pool_size", 0) for score in scores):
            text += (
                " An image is identified if its reconstruction is nearer to it than to any other "
                f"in its batch or in a pool of {pool} public images."
            )
        return text

    def evidence(self, scores: list[Scores]) -> str:
        found = [image for own in scores for image in likenesses(own)]
        best = max(found, key=lambda image: image["psnr"] - image["baseline_psnr"])
        return (
            f"They gave {counted(len(found), 'image')}, the best at {best['psnr']:.1f} dB and SSIM "
            f"{number(best['ssim'])} (baseline {best['baseline_psnr']:.1f} and "
            f"{number(best['baseline_ssim'])})."
        )

    def columns(self, scores: list[Scores]) -> dict[str, Cell]:
        columns = {"PSNR, dB (baseline)": _PSNR.beside("psnr")}
        if any(len(score.get("images", ())) > 1 for score in scores):
            columns["Most leaked (least)"] = _PSNR.beside("most_leaked_psnr", "least_leaked_psnr")
        columns |= super().columns(scores)
        if any(score.get("pool_size") for score in scores):
            identified = Measure("Identified (chance)", percent)
            columns[identified.title] = identified.beside("identified", "identified_chance")
        columns["Labels found"] = lambda score: percent(score.get("label_accuracy"))
        if any("target_error" in score for score in scores):
            columns["Target error"] = lambda score: number(score.get("target_error"))
        return columns

    def summary(self, scores: list[Scores]) -> Scores:
        means = super().summary(scores)
        extremes = {"most_leaked_psnr": max, "least_leaked_psnr": min}
        return means | {k: extremes[k](s[k] for s in scores) for k in extremes.keys() & means}

    def picture(self, compared: Comparison) -> bytes:
        return _images_png(compared.found.inputs, compared.truth, compared.scores)

    def cards(self, compared: Comparison) -> Cards:
        found, truth = compared.found, compared.truth
        rows = compared.scores["images"] if compared.scores else None

        def card(title: str, images: Tensor, labels: Tensor, index: int) -> Card:
            label = compared.label_text(labels[index])
            return Card(_image_png(images[index]), f"{title}: {label}" if label else title)

        pairs = []
        first = range(min(len(found.inputs), _MOST_CARDS))
        for index in _most_leaked(rows, _MOST_CARDS) if rows else first:
            cards = [
                card("Rebuilt", found.inputs, found.labels, rows[index]["match"] if rows else index)
            ]
            if truth and rows:
                cards.insert(0, card("Private", truth["inputs"], truth["labels"], index))
            pairs.append(Pair(cards, self._lines(rows[index]) if rows else []))
        hidden = len(found.inputs) - len(pairs)
        return Cards(
            pairs,
            f"{hidden} more images{', which leaked less,' * bool(rows)} are not shown."
            if hidden
            else "",
        )

    def _lines(self, row: Scores) -> list[str]:
        shown = {key: measure for key, measure in self.measures.items() if key in row}
        lines = [f"{m.title} (baseline): {m.beside(key)(row)}" for key, m in shown.items()]
        if "identified" in row:
            lines.append("Identified" if row["identified"] else "Not identified")
        return lines


def _displayable(pixels: Tensor) -> Any:
    """RGB bytes, height first. Channels that are not a colour image are averaged."""
    colour = pixels if len(pixels) == 3 else pixels.mean(0).expand(3, -1, -1)
    return (colour.clamp(0, 1) * 255).round().to(torch.uint8).permute(1, 2, 0).numpy()


def _image_png(pixels: Tensor) -> bytes:
    buffer = io.BytesIO()
    Image.fromarray(_displayable(pixels)).save(buffer, "png")
    return buffer.getvalue()


def _images_png(guess: Tensor, truth: Params | None, scores: dict[str, Any] | None) -> bytes:
    """Each original above its reconstruction, or reconstructions alone if there is no truth."""
    if truth is None or scores is None:
        columns = [[("Rebuilt", image, "")] for image in guess[:_MOST_SHOWN]]
    else:
        rows = {at: scores["images"][at] for at in _most_leaked(scores["images"], _MOST_SHOWN)}
        columns = [
            [
                ("Private", truth["inputs"][at], ""),
                ("Rebuilt", guess[row["match"]], f"{row['psnr']:.1f} dB"),
            ]
            for at, row in rows.items()
        ]
    depth, across = len(columns[0]), min(len(columns), _PER_ROW)
    down = depth * -(-len(columns) // across)
    height, width = (size / max(guess.shape[-2:]) for size in guess.shape[-2:])
    # One pair of axes for all, since laying out one for each image takes seconds.
    right, bottom = across * (width + _GAP), down * (height + _CAPTION)
    figure = Figure(figsize=(_INCHES * (right + _CAPTION), _INCHES * (bottom + _GAP)))
    axes = figure.add_axes((0, 0, 1, 1))
    for position, column in enumerate(columns):
        for level, (title, image, caption) in enumerate(column):
            x = position % across * (width + _GAP)
            y = (position // across * depth + level) * (height + _CAPTION)
            extent = x, x + width, y + height, y
            axes.imshow(_displayable(image), interpolation="nearest", extent=extent)
            axes.text(x + width / 2, y + height + 0.04, caption, ha="center", va="top")
            if not x:
                axes.text(-0.04, y + height / 2, title, ha="right", va="center", rotation=90)
    axes.set(xlim=(-_CAPTION, right), ylim=(bottom, -_GAP))
    axes.set_axis_off()
    return png_bytes(figure)


def _most_leaked(rows: list[Scores], most: int) -> list[int]:
    """The positions of the images with the highest PSNR, in their order."""
    return sorted(sorted(range(len(rows)), key=lambda at: -rows[at]["psnr"])[:most])
