"""The reference holds every public name and every kind of fit, each with a docstring that names its parameters."""

import doctest
import inspect
import pkgutil
import re
from pathlib import Path

import numpy as np
import pytest
import yaml

import betahat as bh

ROOT = Path(__file__).parents[1]
ENTRIES = {
    name: "members: false" not in options
    for page in sorted((ROOT / "docs" / "reference").glob("*.md"))
    for name, options in re.findall(r"^::: (\S+)\n?(.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
}
(PLUGIN,) = (p for p in yaml.safe_load((ROOT / "mkdocs.yml").read_text("utf-8"))["plugins"] if "mkdocstrings" in p)
LEFT_OUT = [rule.removeprefix("!") for rule in PLUGIN["mkdocstrings"]["handlers"]["python"]["options"]["filters"]]


def shown_members(owner):
    """The methods and properties that the reference shows under a class."""
    for name, member in vars(owner).items():
        function = getattr(member, "fget", None) or getattr(member, "func", None) or member
        if inspect.isfunction(function) and not any(re.search(rule, name) for rule in LEFT_OUT):
            yield name, function


def faults(name, function):
    if not function.__doc__:
        return [f"{name} has no docstring"]
    parameters = [each for each in inspect.signature(function).parameters if each != "self"]
    # A parameter is named in backticks, or at the start of a line in the section "Parameters".
    named = " ".join(re.findall(r"`[^`]*`|^[\w*, ]+(?: :.*)?$", inspect.cleandoc(function.__doc__), re.MULTILINE))
    return [f"{name} does not describe {each}" for each in parameters if not re.search(rf"\b{each}\b", named)]


def test_every_public_name_is_in_the_reference():
    assert [name for name in bh.__all__ if f"betahat.{name}" not in ENTRIES] == []


def test_every_kind_of_fit_is_in_the_reference():
    listed = [pkgutil.resolve_name(name) for name in ENTRIES]
    for name in bh.__all__:
        getattr(bh, name)  # imports its model
    fits = [bh.Fit]
    for fit in fits:
        fits += [each for each in fit.__subclasses__() if each.__module__.startswith("betahat.")]
    assert len(fits) > 15
    assert [fit for fit in fits if fit not in listed] == []


@pytest.mark.parametrize("name", ENTRIES)
def test_docstrings_describe_the_parameters(name):
    entry = pkgutil.resolve_name(name)
    if inspect.isclass(entry):
        assert entry.__doc__
        found = [fault for member in shown_members(entry) if ENTRIES[name] for fault in faults(*member)]
    else:
        found = faults(name, entry)
    assert found == []


@pytest.mark.parametrize("name", ENTRIES)
def test_examples_print_what_is_shown(name, monkeypatch):
    """An example that shows no output is only a sketch of the call, and is not run."""
    monkeypatch.chdir(ROOT)
    entry = pkgutil.resolve_name(name)
    members = [function for _, function in shown_members(entry)] if inspect.isclass(entry) else []
    for each in (entry, *members):
        names = {"bh": bh, "np": np} | {public: getattr(bh, public) for public in bh.__all__}
        example = doctest.DocTestParser().get_doctest(each.__doc__ or "", names, name, None, 0)
        if any(line.want for line in example.examples):
            assert doctest.DocTestRunner(optionflags=doctest.NORMALIZE_WHITESPACE).run(example).failed == 0
