"""Prints docs/reference/keys.md from the schema: python -m rollmesh.recipe_reference"""

import json
from typing import Literal, get_args, get_origin

from rollmesh.config.recipe import list_keys


def reference_page() -> str:
    lines = [
        "# Recipe keys",
        "",
        "Made from the schema by `python -m rollmesh.recipe_reference`. [Placement](placement.md) "
        "has `placement`.",
        "",
        "| Key | Default | Meaning |",
        "|---|---|---|",
    ]
    for key, field in list_keys():
        if not field.description:
            continue
        default = (
            ""
            if field.is_required() or field.default in (None, [], {})
            else f"`{json.dumps(field.default)}`"
        )
        kinds = (field.annotation, *get_args(field.annotation))
        choices = next((get_args(kind) for kind in kinds if get_origin(kind) is Literal), ())
        among = f" One of {', '.join(f'`{choice}`' for choice in choices)}." if choices[1:] else ""
        lines.append(
            f"| `{key}` | {default.replace(chr(34), '')} | "
            f"{' '.join(field.description.split())}{among} |"
        )
    return "\n".join(lines)


if __name__ == "__main__":
    print(reference_page())
