"""Draws docs/context.svg and docs/performance.svg from the tables beside them. Needs matplotlib."""

import itertools
from pathlib import Path

import matplotlib.pyplot as plt
from matplotlib.axes import Axes

DOCS = Path(__file__).resolve().parents[1] / "docs"
TRAINED_LENGTH = 8192
# These colours stay apart for colour-blind readers.
BLACK, RED, BLUE, ORANGE = "#333333", "#d55e00", "#0072b2", "#e69f00"

Table = tuple[list[str], dict[str, list[float]]]


def read_table(page: str, corner: str) -> Table:
    """The column names and the rows of the table whose first cell is `corner`."""
    lines = (DOCS / f"{page}.md").read_text(encoding="utf-8").splitlines()
    rest = itertools.dropwhile(lambda line: not line.startswith(f"| {corner} |"), lines)
    header, _, *rows = (
        [cell.strip(" `") for cell in line.strip("|").split("|")]
        for line in itertools.takewhile(bool, rest)
    )
    return header[1:], {row[0]: [float(cell) for cell in row[1:]] for row in rows}


def context(axes: Axes) -> None:
    names, rows = read_table("context", "Tokens up to")
    ends = [int(name.replace(",", "")) for name in names]
    # The dashes show two lines that overlap.
    styles = [(BLACK, "o-"), (RED, "s-"), (BLUE, "^-"), (ORANGE, "v--")]
    for (name, perplexities), (colour, line) in zip(rows.items(), styles, strict=True):
        axes.plot(ends, perplexities, line, color=colour, label=name)
    axes.axvline(TRAINED_LENGTH, color="grey", linestyle=":")
    axes.annotate("trained length ", (TRAINED_LENGTH, 1.5), color="dimgrey", ha="right")
    axes.set_xticks(ends, names)
    axes.set_title("SmolLM2-135M-Instruct, each scaling with factor 2")
    axes.set_xlabel("End of the band of 2,048 tokens")
    axes.set_ylabel("Perplexity (lower is better)")


def performance(axes: Axes) -> None:
    names, rows = read_table("performance", "AVX-512")
    width = 0.8 / len(names)
    for column, name in enumerate(names):
        axes.bar(
            [row + (column + 0.5) * width - 0.4 for row in range(len(rows))],
            [ratios[column] for ratios in rows.values()],
            0.9 * width,
            color=[BLUE, ORANGE, RED][column // 2],
            alpha=[1, 0.55][column % 2],
            label=name,
        )
    axes.axhline(1, color=BLACK, linestyle=":", label="a plain copy")
    axes.set_xticks(range(len(rows)), [name.replace(", ", "\n") for name in rows], size=7)
    axes.set_title("Rotating 32 + 8 heads of 128, with AVX-512")
    axes.set_ylabel("Time as a multiple of a copy's (lower is better)")


def main() -> None:
    plt.rcParams.update({"svg.hashsalt": "candle-rope", "svg.fonttype": "none"})
    for draw in context, performance:
        figure, axes = plt.subplots(figsize=(8, 4), layout="constrained")
        draw(axes)
        axes.set_ylim(bottom=0)
        axes.set_axisbelow(True)
        axes.grid(axis="y", color="#e5e5e5")
        axes.spines[["top", "right"]].set_visible(False)
        figure.legend(loc="outside right center", frameon=False)
        figure.savefig(DOCS / f"{draw.__name__}.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
