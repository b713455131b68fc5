"""A hook for mkdocs that runs a page's examples and puts each figure below the example that draws it.

An example shows its figure by naming it `figure`. The pages hold no links to these images, so they also read well as
plain Markdown. `python docs/assets/figures.py` redraws the one picture that is committed, the README's.
"""

import contextlib
import io
import re
import shutil
import tempfile
import warnings
from pathlib import Path

import matplotlib
import matplotlib.pyplot as plt
from mkdocs.structure.files import File

ROOT = Path(__file__).parents[2]
EXAMPLE = re.compile(r"^```python\n(.*?)^```\n(?:\s*^```text\n.*?^```\n)?", re.MULTILINE | re.DOTALL)
DRAWS = re.compile(r"^[\w, ]*\bfigure\b[\w, ]* = ", re.MULTILINE)
DOTS_PER_INCH = 130

matplotlib.use("agg")


def draw(markdown):
    """Run the examples up to the last that draws. Gives each figure as a PNG, by the place where its example ends."""
    examples = list(EXAMPLE.finditer(markdown))
    while examples and not DRAWS.search(examples[-1][1]):
        examples.pop()
    images, names = {}, {"__name__": "__main__"}
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder), contextlib.redirect_stdout(io.StringIO()):
        shutil.copytree(ROOT / "examples", "examples")
        for example in examples:
            with warnings.catch_warnings(action="ignore"):  # some examples are there to show a warning
                exec(example[1], names)
            if DRAWS.search(example[1]):
                image = io.BytesIO()
                names["figure"].savefig(image, format="png", dpi=DOTS_PER_INCH, bbox_inches="tight")
                images[example.end()] = image.getvalue()
            plt.close("all")
    return images


def on_page_markdown(markdown, page, config, files):
    """Add the page's figures to the site, and their links to the page."""
    source = Path(page.file.src_uri)
    for number, (end, image) in reversed(list(enumerate(draw(markdown).items(), 1))):
        name = f"figures/{source.stem}-{number}.png"
        files.append(File.generated(config, (source.parent / name).as_posix(), content=image))
        markdown = f"{markdown[:end]}\n![The figure that this example draws]({name})\n{markdown[end:]}"
    return markdown


if __name__ == "__main__":
    (picture,) = draw((ROOT / "README.md").read_text(encoding="utf-8")).values()
    (ROOT / "docs" / "penguins.png").write_bytes(picture)
