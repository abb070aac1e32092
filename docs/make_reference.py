"""Writes docs/reference.md from the docstrings. `make format` runs it."""

import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jaxdense as jd

PAGE = Path(__file__).with_name("reference.md")


def public_objects() -> Iterator[tuple[str, Any]]:
    for prefix, module in (
        ("jd", jd),
        ("jd.ops", jd.ops),
        ("jd.nnx", jd.nnx),
        ("jd.linen", jd.linen),
    ):
        for name in sorted(set(module.__all__) - {"ops"}, key=lambda name: (name.lower(), name)):
            value = getattr(module, name)
            yield f"{prefix}.{name}", value
            for member in dir(value) if inspect.isclass(value) else ():
                method = getattr(value, member)
                own = method.fget if isinstance(method, property) and method.__doc__ else method
                is_ours = str(getattr(own, "__module__", "")).startswith("jaxdense")
                if member[0] != "_" and is_ours:
                    yield f"{prefix}.{name}.{member}", method


def signature(value: Any) -> str:
    """Without annotations. Empty for a property, and for a class that users do not construct."""
    if isinstance(value, property):
        return ""
    if hasattr(value, "create") or value in (jd.TrainState, jd.History, jd.CheckpointError):
        return ""
    is_module = inspect.isclass(value) and issubclass(value, jd.nnx.Chain)  # its metaclass hides it
    parameters = [
        p.replace(annotation=p.empty)
        for p in inspect.signature(value.__init__ if is_module else value).parameters.values()
        if p.name != "self"
    ]
    if value is jd.linen.MLP:
        return "(features, **mlp_options)"
    return str(inspect.Signature(parameters)).replace("<class 'jax.numpy.float32'>", "jnp.float32")


def _as_markdown(docstring: str) -> str:
    def section(match: re.Match[str]) -> str:
        body = textwrap.dedent(match[2])
        if match[1] == "Returns":
            return f"Returns {body[0].lower()}{body[1:]}"
        entries = re.sub(r"^(\w+):", r"- `\1`:", body, flags=re.MULTILINE)
        return f"Raises:\n\n{entries}" if match[1] == "Raises" else entries

    return re.sub(r"^(\w+):\n((?:    .*\n?)+)", section, docstring, flags=re.MULTILINE).replace(
        "``", "`"
    )


def page() -> str:
    parts = ["# API reference\n\nBuilt from the docstrings by `make format`."]
    for name, value in public_objects():
        call = textwrap.fill(name + signature(value), 100, subsequent_indent="    ")
        parts += [
            f"## {name}",
            *[f"```py\n{call}\n```"] * (call != name),
            _as_markdown(inspect.getdoc(value)),
        ]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
