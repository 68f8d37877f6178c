"""Where things lie in the repository."""

from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[3]
ARTIFACTS = REPOSITORY / "artifacts"
CORPUS = REPOSITORY / "tests/corpus"


def corpus_cases() -> list[str]:
    """Returns the names of the corpus's cases, in order."""
    return sorted(folder.name for folder in CORPUS.iterdir())
