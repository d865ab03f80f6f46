"""A JSON file to which each finished run is appended, so that an experiment can be resumed and extended."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fused_peft.serialization.adapter_file import write_file_atomically

Record = dict[str, Any]


class Results:
    def __init__(self, path: Path, setup: Record | None = None) -> None:
        """Open the file, or create it with `setup`. Raises ValueError if it has a different setup."""
        self.path = path
        if setup and not path.exists():
            self._write_content({"setup": setup, "runs": []})
        self.setup = self.read_content()["setup"]
        if setup and (changed := [key for key in setup if setup[key] != self.setup.get(key)]):
            raise ValueError(f"{path} holds runs with different {', '.join(changed)}: choose another --results")

    def read_content(self) -> Record:
        return json.loads(self.path.read_text(encoding="utf-8"))

    def update_content(self, **entries: Any) -> None:
        self._write_content(self.read_content() | entries)

    def find_runs(self, **key: Any) -> list[Record]:
        return [run for run in self.read_content()["runs"] if key.items() <= run.items()]

    def add_run(self, run: Record) -> None:
        self.update_content(runs=[*self.find_runs(), run])
        print(json.dumps(run), flush=True)

    def measure_if_missing(self, measure: Callable[[], Record], **key: Any) -> None:
        if not self.find_runs(**key):
            self.add_run(key | measure())

    def _write_content(self, content: Record) -> None:
        rows = ",\n".join(f"    {json.dumps(run)}" for run in content["runs"])  # one line per run
        text = json.dumps(content | {"runs": None}, indent=2).replace('"runs": null', f'"runs": [\n{rows}\n  ]')
        self.path.parent.mkdir(parents=True, exist_ok=True)
        write_file_atomically(self.path, f"{text}\n".encode())


def select_best_lr(runs: list[Record]) -> float | None:
    """Return the learning rate with the best validation accuracy, the lowest on a tie, or None without a search."""
    search_runs = [run for run in runs if run["split"] == "validation"]
    return max(search_runs, key=lambda run: (run["accuracy"], -run["lr"]))["lr"] if search_runs else None
