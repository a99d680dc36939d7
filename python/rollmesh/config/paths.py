"""Tells whether a string in a recipe is a data file, a glob pattern or a template's own text."""

TEXT_ENDINGS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt")
BINARY_ENDINGS = (".parquet", ".arrow", ".feather")
ENDINGS = (*TEXT_ENDINGS, *BINARY_ENDINGS)
COMPRESSIONS = (".gz", ".bz2", ".xz", ".zst")


def has_wildcard(name: str) -> bool:
    return any(mark in name for mark in "*?[")


def is_jinja(text: str) -> bool:
    return "{{" in text or "{%" in text
