"""Draws docs/context.svg from the perplexity table in docs/context.md.

Usage: python scripts/plot_context.py
"""

import itertools
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).resolve().parents[1] / "docs"
TRAINED_LENGTH = 8192
# The colours stay apart for colour-blind readers, and the dashes show lines that overlap.
STYLES = {
    "default": ("#333333", "o", "-"),
    "linear": ("#d55e00", "s", "-"),
    "dynamic": ("#0072b2", "^", "-"),
    "yarn": ("#e69f00", "v", "--"),
}


def read_table(page: Path) -> tuple[list[float], dict[str, list[float]]]:
    """The end of each band, and the perplexities of each rope type."""
    lines = page.read_text(encoding="utf-8").splitlines()
    rest = itertools.dropwhile(lambda line: not line.startswith("| Tokens up to"), lines)
    header, _, *rows = (line.strip("|").split("|") for line in itertools.takewhile(bool, rest))

    def numbers(cells: list[str]) -> list[float]:
        return [float(cell.replace(",", "")) for cell in cells[1:]]

    return numbers(header), {row[0].strip(" `"): numbers(row) for row in rows}


def main() -> None:
    ends, table = read_table(DOCS / "context.md")
    plt.rcParams.update({"svg.hashsalt": "context", "svg.fonttype": "none"})
    figure, axes = plt.subplots(figsize=(7.5, 4), layout="constrained")
    for name, perplexities in table.items():
        colour, marker, line = STYLES[name]
        axes.plot(ends, perplexities, color=colour, marker=marker, linestyle=line, label=name)

    axes.axvline(TRAINED_LENGTH, color="grey", linestyle=":")
    axes.annotate("trained length ", (TRAINED_LENGTH, 1.5), color="dimgrey", ha="right")
    axes.set_xticks(ends, [f"{end:,.0f}" for end in ends])
    axes.set_ylim(bottom=0)
    axes.set_title("SmolLM2-135M-Instruct, each scaling with factor 2")
    axes.set_xlabel("End of the band of 2,048 tokens")
    axes.set_ylabel("Perplexity (lower is better)")
    axes.grid(axis="y", color="#e5e5e5")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(title="rope_type", loc="outside right center", frameon=False)
    figure.savefig(DOCS / "context.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
