"""Prints docs/reference/keys.md from the schema: python -m rollmesh.recipe_reference"""

import json
from typing import Literal, get_args, get_origin

from rollmesh.config.fields import list_keys
from rollmesh.config.recipe import Recipe


def reference_page() -> str:
    lines = [
        "# Recipe keys",
        "",
        "This page is generated from the settings' declarations by `python -m "
        "rollmesh.recipe_reference`. The keys under `placement` are described in "
        "[Placement](placement.md).",
        "",
        "| Key | Default | Meaning |",
        "|---|---|---|",
    ]
    for key, field in list_keys(Recipe):
        if not field.description:
            continue
        default = (
            ""
            if field.is_required() or field.default in (None, [], {})
            else f"`{json.dumps(field.default)}`"
        )
        kinds = (field.annotation, *get_args(field.annotation))
        choices = next((get_args(kind) for kind in kinds if get_origin(kind) is Literal), ())
        choice_list = (
            f" The choices are {', '.join(f'`{choice}`' for choice in choices)}."
            if choices[1:]
            else ""
        )
        lines.append(
            f"| `{key}` | {default.replace(chr(34), '')} | "
            f"{' '.join(field.description.split())}{choice_list} |"
        )
    return "\n".join(lines)


if __name__ == "__main__":
    print(reference_page())
